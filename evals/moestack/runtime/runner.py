"""One rank's model with its cache and graphs: a batch in, and a readout once the device is done."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moestack.architectures import window_of
from moestack.config import StackConfig
from moestack.errors import Failed
from moestack.loading.model import load_model
from moestack.resolution import import_function
from moestack.runtime import memory
from moestack.runtime.attention import PagedAttention
from moestack.runtime.batch import Batch, Inputs, Pending, Readout, padding
from moestack.runtime.collectives import Group
from moestack.runtime.context import Context
from moestack.runtime.graphs import Graphs
from moestack.runtime.head import UnroundedHead
from moestack.transforms import elementwise_fusion, multi_stream_moe

_LOGIT_ROWS = 256  # at once; a row of a large vocabulary takes megabytes
_REHEARSED_TOP = 20


@dataclass(frozen=True)
class Recipe:
    """All that a rank needs to build its runner."""

    folder: Path | None  # None for random weights
    model: Any  # transformers' text configuration
    config: StackConfig  # resolved
    hooks: tuple[Callable[["Runner"], None], ...] = ()  # called once the model is built, before any forward pass


class Runner:
    @torch.inference_mode()
    def __init__(self, recipe: Recipe, device: torch.device, group: Group | None = None) -> None:
        self.config = config = recipe.config
        self.context = context = Context(config, device, group)
        self.graphs: Graphs | None = None
        self.model = load_model(recipe.folder, recipe.model, config, context)
        self.layers = self.model.model.layers
        for index, layer in enumerate(self.layers):
            module = layer.self_attn
            sinks = getattr(module, "sinks", None)
            module.paged = PagedAttention(context, module.scaling, window_of(recipe.model, index), sinks)
        if config.transforms.elementwise_fusion.enabled:
            elementwise_fusion.apply(self.model, context)
        if config.transforms.multi_stream_moe.enabled:
            multi_stream_moe.apply(self.model, multi_stream_moe.SideStream(context))
        self.unrounded_head = UnroundedHead(self.model)
        if config.setup:
            import_function(config.setup, "setup")(self.model)
        for hook in recipe.hooks:
            hook(self)
        try:
            self.blocks = self._allocate_cache()
            if config.cuda_graph_config.enabled and config.max_seq_len:
                longest = -(-config.max_seq_len // config.kv_cache_config.tokens_per_block)
                self.graphs = Graphs(config.cuda_graph_config, context, self._forward_padded, longest)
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
        in_float32, parts = np.isin(batch.read_rows, batch.unrounded), []
        listed = min(max(batch.top.values(), default=0), self.model.config.vocab_size)
        for unrounded in (False, True):
            reads = np.flatnonzero(in_float32 == unrounded)
            for start in range(0, len(reads), _LOGIT_ROWS):
                part = reads[start : start + _LOGIT_ROWS]
                rows, wanted = (
                    torch.from_numpy(array[part]).to(hidden.device, non_blocking=True)
                    for array in (batch.read_rows, batch.targets)
                )
                logprobs = self.logits(hidden[rows], unrounded).log_softmax(-1, dtype=torch.float32)
                best = logprobs.argmax(-1, keepdim=True)
                scored = logprobs.gather(1, torch.where(wanted < 0, best, wanted))
                listing = not batch.top.keys().isdisjoint(batch.read_rows[part].tolist())
                parts.append((part, best[:, 0], scored, logprobs.topk(listed) if listing else None))

        def wait() -> Readout:
            picks, values = np.empty_like(batch.read_rows), np.empty_like(batch.targets, float)
            top = {}
            for part, picked, scored, likeliest in parts:
                picks[part], values[part] = picked.cpu().numpy(), scored.cpu().numpy()
                if likeliest is not None:
                    lists = zip(part.tolist(), likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
                    for read, tokens, logprobs in lists:
                        if count := batch.top.get(batch.read_rows[read]):
                            top[read] = dict(zip(tokens[:count], logprobs, strict=False))
            return Readout(picks.tolist(), values.tolist(), top)

        return wait

    def logits(self, hidden: torch.Tensor, unrounded: bool = False) -> torch.Tensor:
        head = self.unrounded_head if unrounded and hidden.dtype != torch.float32 else self.model.lm_head
        logits, config = head(hidden), self.model.config
        if config.model_type == "granitemoe":
            return logits.float().div_(config.logits_scaling)
        if config.model_type == "gemma4_text" and (cap := config.final_logit_softcapping):
            return logits.float().div_(cap).tanh_().mul_(cap)
        return logits

    def _forward_padded(self, inputs: Inputs) -> torch.Tensor:
        return self.forward(inputs, padded=True)

    def _allocate_cache(self) -> int:
        config, device, group = self.config, self.context.device, self.context.group
        attention = [layer.self_attn.paged for layer in self.layers]
        set_aside, sharers = 0, config.tp_size
        if device.type == "cpu":
            self._rehearse(1)
        else:
            activations = memory.peak_of(lambda: self._rehearse(config.max_num_tokens or 1), device)
            set_aside = activations + memory.graph_reserve(config, activations, len(attention))
            sharers = -(-config.tp_size // torch.cuda.device_count())
        if group:
            torch.distributed.barrier()  # ranks that share a device must all have loaded before it is divided
        per_token = sum(layer.bytes_per_token for layer in attention)
        blocks = memory.cache_blocks(config, memory.free_memory(device), set_aside, per_token, sharers)
        for layer in attention:
            layer.allocate(blocks, config.kv_cache_config.tokens_per_block)
        return blocks

    def _rehearse(self, rows: int) -> None:
        """A step with no cache, which grows the workspace to its largest and shows the cache's shapes."""
        if self.context.group:
            self.context.group.rows = [rows] * self.config.tp_size
        read = np.arange(min(rows, _LOGIT_ROWS))
        tokens = np.arange(rows) % self.model.config.vocab_size
        batch = replace(padding(rows), tokens=tokens, read_rows=read, targets=np.zeros_like(read)[:, None])
        hidden = self.forward(batch.to(self.context.device))
        self.read_out(hidden, batch)
        self.read_out(hidden, replace(batch, unrounded=tuple(read), top={0: _REHEARSED_TOP}))
