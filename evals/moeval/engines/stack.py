"""Answers requests with the fused MoE stack."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from moestack.config import StackConfig
from moestack.errors import CannotRun, Failed, Refused
from moestack.resolution import inspect_machine, resolve
from moestack.runtime.engine import Engine
from moestack.runtime.runner import Recipe, Runner
from moestack.runtime.sequence import Job
from moeval.engines import faults
from moeval.engines.protocol import Advance, Generate, Reply, Request, Score, share_forward_passes
from moeval.engines.stopping import Stop
from moeval.errors import BadInput, EngineError, Unavailable
from moeval.models import Checkpoint
from moeval.runs import BLOCK_FP8_OF_EXPERTS, EngineReport


class StackSession:
    def __init__(self, engine: Engine, checkpoint: Checkpoint, requested: dict[str, Any]) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        self.requested = requested
        self.max_length = engine.config.max_seq_len or 0
        self.quantiser = BLOCK_FP8_OF_EXPERTS
        self._stops: dict[tuple[str, ...], Stop] = {}

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]:
        groups = share_forward_passes(requests)
        jobs = [self._job([requests[index] for index in group]) for group in groups]
        done = self.engine.run(jobs, lambda sequence: advance(1 + len(sequence.alternatives)))
        replies = {}
        for (leader, *others), sequence in zip(groups, done, strict=True):
            picks = tuple(sequence.picks)
            reason: Any = "scored" if sequence.job.forced else "stop" if sequence.stopped else "length"
            replies[leader] = Reply(
                picks, tuple(sequence.logprobs), reason, unrounded=sequence.job.unrounded, top=tuple(sequence.top)
            )
            replies |= {i: Reply(picks, (value,)) for i, value in zip(others, sequence.alternatives, strict=True)}
        return [replies[index] for index in range(len(requests))]

    def flush_cache(self) -> None:
        self.engine.flush_cache()

    def report(self) -> EngineReport:
        config, counters = self.engine.config, self.engine.counters()
        if not counters.get("moe_calls") and not counters.get("fp8_moe_calls"):
            raise EngineError(f"moe_backend {config.moe_backend!r} was never called")
        settings = config.model_dump(mode="json")
        settings["kv_cache_config"]["max_tokens"] = self.engine.cache_tokens
        return EngineReport(
            name="stack",
            device=torch.cuda.get_device_name() if config.device == "cuda" else "cpu",
            requested=self.requested,
            settings=settings,
            counters=counters,
            not_exercised=[feature for feature, counter in _features(config).items() if not counters.get(counter)],
        )

    def _job(self, sharers: list[Request]) -> Job:
        request = sharers[0]
        if isinstance(request, Generate):
            if request.stop not in self._stops:
                self._stops[request.stop] = Stop(self.checkpoint.tokenizer, self.checkpoint.end_tokens, request.stop)
            return Job(
                request.prompt, request.max_tokens, stop=None if request.ignore_eos else self._stops[request.stop]
            )
        others = tuple(other.tokens[0] for other in sharers[1:] if isinstance(other, Score))
        job = Job(request.prompt, len(request.tokens), request.tokens, not request.decode, others)
        return replace(job, unrounded=request.unrounded, top=request.top)


@contextmanager
def open_stack(
    checkpoint: Checkpoint,
    asked: StackConfig,
    requested: dict[str, Any],
    *,
    strict: bool,
    fault: str | None = None,
    hooks: tuple[Callable[[Runner], None], ...] = (),
) -> Iterator[StackSession]:
    planted = faults.choose(fault) if fault else None
    config = resolve_or_refuse(checkpoint, asked, strict=strict)
    if planted and (lacking := planted.dormant(config)):
        warnings.warn(f"fault {planted.name} will not fire: it needs {lacking}", faults.Dormant, stacklevel=1)
    folder = None if config.load_format == "dummy" else checkpoint.weight_files()[0].parent
    hooks = (planted.in_runner, *hooks) if planted else hooks
    with (
        _as_our_errors(),
        closing(Engine(Recipe(folder, checkpoint.config.get_text_config(), config, hooks))) as engine,
    ):
        if planted:
            planted.in_engine(engine)
        yield StackSession(engine, checkpoint, requested)


def resolve_or_refuse(checkpoint: Checkpoint, asked: StackConfig, *, strict: bool) -> StackConfig:
    """The settings that take effect. If `strict`, nothing that was asked for may fall back."""
    with _as_our_errors():
        resolved = resolve(asked, checkpoint.config.get_text_config(), inspect_machine(asked.device))
    for fallback in resolved.fallbacks:
        if strict:
            raise Unavailable(fallback.rpartition("; ")[0])
        warnings.warn(fallback, stacklevel=1)
    return resolved.config


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise BadInput(str(error)) from None
    except CannotRun as error:
        raise Unavailable(str(error)) from None
    except Failed as error:
        raise EngineError(str(error)) from None


def _features(config: StackConfig) -> dict[str, str]:
    """Each feature that is on, with the counter that shows it at work."""
    graphs, transforms = config.cuda_graph_config, config.transforms
    chunked_moe = (config.moe_max_num_tokens or 0) < (config.max_num_tokens or 0) * config.dp_size
    features = [
        (True, "decode", "decoded_tokens"),
        (True, "chunked prefill", "prefill_chunks"),
        (config.kv_cache_config.enable_block_reuse, "prefix reuse", "reused_blocks"),
        (chunked_moe, "MoE chunking", "moe_chunks"),
        (graphs.enabled, "decode graphs", "graph_replays"),
        (graphs.enabled, "graph padding", "padded_rows"),
        (graphs.piecewise, "piecewise graphs", "piecewise_replays"),
        (transforms.multi_stream_moe.enabled, "multi_stream_moe", "side_stream_forks"),
        (transforms.elementwise_fusion.enabled, "elementwise_fusion", "fused_elementwise_calls"),
    ]
    return {feature: counter for on, feature, counter in features if on}
