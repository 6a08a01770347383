"""One rank's model with its cache and graphs: a batch in, and its output once the device is done."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moestack import memory
from moestack.architecture import Architecture
from moestack.config import StackConfig
from moestack.errors import Failed
from moestack.inputs import Inputs
from moestack.layers.collectives import Group
from moestack.layers.context import Context
from moestack.layers.head import Float32Head
from moestack.loading.cache_scales import CacheScales
from moestack.loading.model import load_model
from moestack.resolution import import_function
from moestack.runtime.batch import Batch, Pending, StepOutput, padding
from moestack.runtime.cache_size import Capacity, cache_capacity, demand_of, graph_reserve
from moestack.runtime.graphs import Graphs
from moestack.runtime.head_runner import load_head
from moestack.runtime.preparing import prepare
from moestack.runtime.sampler import sample
from moestack.runtime.sequence import OutputOptions
from moestack.transforms import router_fusion

_LOGIT_ROWS = 256  # at once; a row of a large vocabulary takes megabytes
_LARGEST_OUTPUT = OutputOptions(float32_logits=True, top_logprobs=20)  # that the profile run leaves room for


def _sent(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned can make the host wait for the step, and not plan the next."""
    held = torch.from_numpy(array)
    return held.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else held


@dataclass(frozen=True)
class RunnerConfig:
    """All that a rank needs to build its runner."""

    folder: Path | None  # None for random weights
    model: Any  # transformers' text configuration
    settings: StackConfig  # resolved
    hooks: tuple[Callable[["ModelRunner"], None], ...] = ()  # called once the model is built, before any forward pass


class ModelRunner:
    @torch.inference_mode()
    def __init__(self, runner_config: RunnerConfig, device: torch.device, group: Group | None = None) -> None:
        self.config = config = runner_config.settings
        self.context = context = Context(config, device, group)
        self.graphs: Graphs | None = None
        self.model = load_model(runner_config.folder, runner_config.model, config, context)
        self.architecture: Architecture = self.model.architecture
        self.layers = self.model.model.layers
        scales = (
            CacheScales(runner_config.folder, runner_config.model) if config.kv_cache_config.dtype == "fp8" else None
        )
        self.attentions = prepare(self.model, config, context, scales)  # by layer
        self.head = load_head(runner_config.folder, runner_config.model, self.model, config, context)
        self.float32_head = Float32Head(self.model)
        if config.setup:
            import_function(config.setup, "setup")(self.model)
        for hook in runner_config.hooks:
            hook(self)
        if config.transforms.elementwise_fusion.enabled:
            router_fusion.apply(self.model, context, self.float32_head.weight.dtype)
        try:
            self.capacity = self._allocate_cache()
            if config.cuda_graph_config.enabled and config.max_seq_len:
                longest = -(-config.max_seq_len // config.kv_cache_config.tokens_per_block)
                self.graphs = Graphs(config.cuda_graph_config, context, self._forward_padded, longest, self.capacity)
                if self.head:
                    self.head.capture(longest, self.capacity.blocks)
        except torch.OutOfMemoryError:
            raise Failed(
                f"the GPU ran out of memory with {memory.gib(torch.cuda.memory_allocated(device))} in use, preparing "
                f"steps of {config.max_num_tokens} tokens; "
                "lower max_num_tokens or kv_cache_config.free_gpu_memory_fraction"
            ) from None
        context.counters.clear()

    @torch.inference_mode()
    def step(self, batch: Batch) -> Pending:
        inputs = batch.to(self.context.device)
        if self.context.dense_up_to and batch.lengths.max() > self.context.dense_up_to:
            self.context.counters["sparse_steps"] += 1
        hidden = self.graphs.replay(inputs) if self.graphs else None
        if hidden is None:
            hidden = self.forward(inputs, padded=bool(batch.slots[-1] < 0))
        return self.read_out(hidden, batch)

    def forward(self, inputs: Inputs, *, padded: bool = False) -> torch.Tensor:
        self.context.inputs = inputs
        self.context.real_rows = inputs.slots[:, None] >= 0 if padded else None
        output = self.model.model(input_ids=inputs.tokens[None], position_ids=inputs.positions[None], use_cache=False)
        return output.last_hidden_state[0]

    def read_out(self, hidden: torch.Tensor, batch: Batch) -> Pending:
        in_float32 = np.array([options.float32_logits for options in batch.options], bool)
        counts = np.array([options.top_logprobs for options in batch.options], np.int64)
        listed, parts = min(int(counts.max(initial=0)), self.model.config.vocab_size), []
        for float32 in (False, True):
            reads = np.flatnonzero(in_float32 == float32)
            for start in range(0, len(reads), _LOGIT_ROWS):
                part = reads[start : start + _LOGIT_ROWS]
                rows, wanted = (_sent(array[part], hidden.device) for array in (batch.read_rows, batch.targets))
                logprobs = self.logits(hidden[rows], float32).log_softmax(-1, dtype=torch.float32)
                best = self.choose(logprobs, batch, part)[:, None]
                scored = logprobs.gather(1, torch.where(wanted < 0, best, wanted))
                parts.append((part, best[:, 0], scored, logprobs.topk(listed) if counts[part].any() else None))

        def wait() -> StepOutput:
            chosen_tokens, values = np.empty_like(batch.read_rows), np.empty_like(batch.targets, float)
            top_logprobs = {}
            for part, chosen, scored, likeliest in parts:
                chosen_tokens[part], values[part] = chosen.cpu().numpy(), scored.cpu().numpy()
                if likeliest is not None:
                    lists = zip(part.tolist(), likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
                    for read, tokens, logprobs in lists:
                        if count := counts[read]:
                            top_logprobs[read] = dict(zip(tokens[:count], logprobs, strict=False))
            return StepOutput(chosen_tokens.tolist(), values.tolist(), top_logprobs)

        return wait

    def choose(self, logprobs: torch.Tensor, batch: Batch, reads: np.ndarray) -> torch.Tensor:
        chosen = logprobs.argmax(-1)
        if batch.draws:
            draws = {row: batch.draws[read] for row, read in enumerate(reads.tolist()) if read in batch.draws}
            sample(logprobs, draws, chosen)
        return chosen

    def logits(self, hidden: torch.Tensor, float32: bool = False) -> torch.Tensor:
        head = self.float32_head if float32 and hidden.dtype != torch.float32 else self.model.lm_head
        return self.architecture.scale_logits(head(hidden))

    def _forward_padded(self, inputs: Inputs) -> torch.Tensor:
        return self.forward(inputs, padded=True)

    def _allocate_cache(self) -> Capacity:
        config, device, group = self.config, self.context.device, self.context.group
        set_aside, sharers = 0, config.tp_size
        if device.type == "cpu":
            self._profile_run(1)
        else:
            activations = memory.peak_of(lambda: self._profile_run(config.max_num_tokens or 1), device)
            set_aside = activations + graph_reserve(config, activations, len(self.layers))
            sharers = -(-config.tp_size // torch.cuda.device_count())
        if group:
            torch.distributed.barrier()  # ranks that share a device must all have loaded before it is divided
        demand = demand_of(self.context.caches, config.max_drafts)
        capacity = cache_capacity(config, memory.free_memory(device), set_aside, demand, sharers)
        capacity.allocate(self.context.caches, config.kv_cache_config.tokens_per_block)
        return capacity

    def _profile_run(self, rows: int) -> None:
        """A step with no cache, which grows the workspace to its largest and shows the cache's shapes."""
        if self.context.group:
            self.context.group.rows = [rows] * self.config.tp_size
        read = np.arange(min(rows, _LOGIT_ROWS))
        tokens = np.arange(rows) % self.model.config.vocab_size
        batch = replace(padding(rows), tokens=tokens, read_rows=read, targets=np.zeros_like(read)[:, None])
        hidden = self.forward(batch.to(self.context.device))
        for options in (OutputOptions(), _LARGEST_OUTPUT):
            self.read_out(hidden, replace(batch, options=(options,) * len(read)))
        if self.head:
            self.head.profile(batch)
