"""CUDA graphs: one graph for a decode step, and pieces between the attention calls for any other."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from moestack.config import CudaGraphConfig
from moestack.inputs import Inputs
from moestack.layers.context import Context
from moestack.runtime.batch import padding

Forward = Callable[[Inputs], torch.Tensor]


@dataclass
class Captured:
    inputs: Inputs
    output: torch.Tensor
    steps: list[Callable[[], None]] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)  # what one replay does


class Graphs:
    def __init__(self, config: CudaGraphConfig, context: Context, forward: Forward, blocks_per_sequence: int) -> None:
        self.context = context
        self.forward = forward
        self.decode: dict[int, Captured] = {}
        self.piecewise: dict[int, Captured] = {}
        sizes = [(size, False) for size in config.batch_sizes or ()]
        sizes += [(size, True) for size in config.piecewise_num_tokens or ()]
        blank = padding(max(sizes)[0]).to(context.device)
        self._static = replace(blank, block_tables=blank.block_tables.repeat(1, blocks_per_sequence))
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        gc.collect()  # freeing an older executor's graphs in the middle of a capture would spoil it
        # Largest first, so that the smaller ones fit in the memory that it leaves in the pool.
        for size, pieces in sorted(sizes, reverse=True):
            (self.piecewise if pieces else self.decode)[size] = self._capture(size, pieces)

    def replay(self, inputs: Inputs) -> torch.Tensor | None:
        """The model's output, or None if no graph fits."""
        rows = len(inputs.tokens)
        whole = inputs.decodes == rows and rows <= max(self.decode)
        graphs = self.decode if whole else self.piecewise
        size = min((size for size in graphs if size >= rows), default=None)
        if size is None:
            return None
        captured = graphs[size]
        self.load(captured.inputs, inputs, whole)
        self.context.inputs = inputs
        for step in captured.steps:
            step()
        self.context.counters.update(captured.counters)
        self.context.counters.update({"graph_replays" if whole else "piecewise_replays": 1, "padded_rows": size - rows})
        return captured.output[:rows]

    def load(self, static: Inputs, inputs: Inputs, whole: bool) -> None:
        rows = len(inputs.tokens)
        static.tokens[:rows], static.positions[:rows] = inputs.tokens, inputs.positions
        static.slots[:rows], static.slots[rows:] = inputs.slots, -1
        if whole:
            static.lengths[:rows], static.lengths[rows:] = inputs.lengths, 0
            static.block_tables[:rows, : inputs.block_tables.shape[1]] = inputs.block_tables

    def _capture(self, size: int, pieces: bool) -> Captured:
        context, s = self.context, self._static
        rows = (s.tokens[:size], s.positions[:size], s.slots[:size])
        inputs = Inputs(*rows, s.starts[: size + 1], s.lengths[:size], s.block_tables[:size], size)
        graph = torch.cuda.CUDAGraph()

        def run_outside(step: Callable[[], None]) -> None:
            nonlocal graph
            graph.capture_end()
            captured.steps += [graph.replay, step]
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool)

        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            shown = self.forward(inputs)  # compiles kernels and sets up libraries, which a capture cannot
            captured = Captured(inputs, context.workspace.get("graph.output", shown.shape, shown.dtype))
            context.counters.clear()
            context.outside_graph = run_outside if pieces else None
            torch.cuda.synchronize()
            graph.capture_begin(self._pool)
            try:
                captured.output.copy_(self.forward(inputs))
            finally:
                context.outside_graph = None
                graph.capture_end()
        captured.steps.append(graph.replay)
        captured.counters.update(context.counters)
        return captured
