"""One rank's audit: decides what each step records, and has it judged before the next step overwrites it."""

import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from moestack.runtime.batch import Batch, Pending, StepOutput
from moestack.runtime.model_runner import ModelRunner
from moeval.engines.stack.audit.experts import ExpertsAudit
from moeval.engines.stack.audit.probing import Probes
from moeval.engines.stack.audit.recorder import Recorder, Records
from moeval.engines.stack.audit.selection import Selection
from moeval.engines.stack.audit.tallying import Tallies
from moeval.engines.stack.faults.injection import around
from moeval.engines.stack.oracle.experts import Rows
from moeval.formats.audit import PARTS, Audit, Tally

_PROBES_APART = 1.3  # once each layer has had one, the steps between probes grow by this factor
_QUIET_REPLAYS = 8  # after this many with nothing new, only one replay in as many is looked at


def install(runner: ModelRunner) -> None:
    runner.auditor = Auditor(runner)  # type: ignore[attr-defined]


def collect(last: bool, runner: ModelRunner) -> Audit:
    """What was found since the previous `last` one."""
    return runner.auditor.collect(last)  # type: ignore[attr-defined]


class Auditor:
    def __init__(self, runner: ModelRunner) -> None:
        config, group = runner.config, runner.context.group
        self.runner, self.everything = runner, config.audit == "all"
        self.recorder = Recorder(runner, self.everything)
        self.tallies = Tallies(group.rank if group else None, config.tp_size)
        self.experts = ExpertsAudit(self.recorder.experts, config, self.tallies)
        self.probes = Probes(runner, self.tallies, self.everything)
        experts = max((moe.weights.experts for moe in self.recorder.experts.values()), default=0)
        most = (config.max_num_tokens or 1) * config.dp_size
        self.selection = Selection(len(runner.layers), experts, most, seed=group.rank if group else 0)
        self._repeats_attention = bool(group and group.rank and not group.attention_dp)
        self._rows = self._quiet = 0
        self._steps: Counter[bool] = Counter()  # these three are by whether a step only decodes
        self._probed: Counter[bool] = Counter()
        self._next_probe: Counter[bool] = Counter()
        around(runner, "step", self._step)

    @torch.inference_mode()
    def collect(self, last: bool) -> Audit:
        self.experts.finish()
        audit = Audit(rows=self._rows, row_counts=self.selection.row_counts(), parts=self.tallies.parts)
        if last:
            self._rows, self.tallies.parts = 0, dict.fromkeys(PARTS, Tally())
            self._steps.clear()
            self._next_probe.clear()
        return audit

    def _step(self, original: Callable[[Batch], Pending], batch: Batch) -> Pending:
        probe, turn = self._probe(batch), self._steps.total()
        pending, records, replayed = self.recorder.step(original, batch, self.recorder.plan(turn, probe))
        group, real = self.runner.context.group, len(batch.tokens)
        rows = sum(group.rows) if group and group.attention_dp else real
        self._rows += rows * len(self.recorder.experts)

        @torch.inference_mode()
        def wait() -> StepOutput:
            output, novel = pending(), self.selection.novel
            if self.everything or not replayed or self._quiet < _QUIET_REPLAYS or turn % _QUIET_REPLAYS == 0:
                self._take_rows(records, rows)
                self._quiet = self._quiet + replayed if novel == self.selection.novel else 0
            if probe is not None:
                self._judge_probed(records, batch)
            return output

        return wait

    def _probe(self, batch: Batch) -> int | None:
        """The number of this step's probe of attention and the router, if it has one."""
        kind = batch.decodes == len(batch.tokens)
        self._steps[kind] += 1
        steps = self._steps[kind]
        if self._repeats_attention or batch.slots[-1] < 0 or (steps < self._next_probe[kind] and not self.everything):
            return None
        self._next_probe[kind] = 0 if steps < len(self.runner.layers) else int(steps * _PROBES_APART) + 1
        self._probed[kind] += 1
        return self._probed[kind] - 1

    def _take_rows(self, records: Records, real: int) -> None:
        layers = [layer for place, layer in records if place == "output"]
        if not layers:  # this rank holds no experts
            return
        on_host = torch.stack([records["experts", layer][1] for layer in layers]).cpu().numpy()
        on_host[:, real:] = -1
        size = on_host.shape[1]
        chunks = -(-size // self.runner.context.moe_max_num_tokens)
        edges = np.cumsum([0, *(size // chunks + (index < size % chunks) for index in range(chunks))]).tolist()
        for layer, ids in zip(layers, on_host, strict=True):
            for start, end in itertools.pairwise(edges):
                if start < real:
                    chosen = self.selection.choose(layer, ids[start:end], min(end, real) - start)
                    chosen = np.arange(min(end, real) - start) if self.everything else chosen
                    if len(chosen):
                        call = Rows(*records["experts", layer], *records["output", layer])
                        self.experts.add(
                            layer, call.take(slice(start, end)) if chunks > 1 else call, ids[start:end], chosen
                        )

    def _judge_probed(self, records: Records, batch: Batch) -> None:
        for (place, layer), tensors in records.items():
            if place == "attention":
                self.probes.attention(layer, batch, *tensors)
            elif place == "router" and ("routes", layer) in records:
                module, routes = self.recorder.routers[layer], records["routes", layer]
                self.probes.router(layer, module, len(batch.tokens), tensors[0], *routes)
