"""One recurrent layer's state, and the convolution and recurrence that run through it."""

from typing import NamedTuple

import torch

from moestack.errors import InvalidConfig
from moestack.inputs import SCAN_TERMS
from moestack.layers.cache import SequenceCache
from moestack.layers.context import Context


class Heads(NamedTuple):
    number: int
    size: int


def require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise InvalidConfig(f"the stack runs a recurrent layer's convolution with SiLU only, and not {activation!r}")


class Recurrent(SequenceCache):
    """A short convolution gives queries, keys and values; see `reference.recurrence` for what follows."""

    def __init__(
        self,
        context: Context,
        convolution: torch.nn.Conv1d,
        keys: Heads,
        values: Heads,
        *,
        delta: bool,
        skip: torch.Tensor | None = None,
    ) -> None:
        """With `delta` the channels are queries, keys and values, as in Gated DeltaNet. Mamba-2 has the reverse."""
        channels, _, taps = convolution.weight.shape
        history, state = (taps - 1, channels), (values.number, keys.size, values.size)
        super().__init__(context, (history, convolution.weight.dtype), (state, torch.float32))
        self.convolution = convolution
        self.keys = keys
        self.values = values
        self.delta = delta
        self.skip = skip

    def __call__(self, channels: torch.Tensor, log_decay: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
        """From [tokens, channels] and two of [tokens, value heads], to [tokens, value heads, size]."""
        context, given = self.context, (channels, log_decay.float().contiguous(), rate.float().contiguous())
        out = context.workspace.get("recurrent.out", (len(channels), *self.values), channels.dtype)
        if not self.cache:  # the pass that measures memory
            self.convolved(channels)
            self._kept(given)
            given[1].new_empty(*log_decay.shape, SCAN_TERMS)  # so that it counts in the peak
            return out.zero_()
        if context.inputs.states is None:  # a rank with no sequences
            return out.zero_()
        if context.outside_graph is None:
            self.advance(*given, out)
        else:
            kept = self._kept(given)
            out.zero_()
            context.outside_graph(lambda: self.advance(kept[0], kept[1], kept[2], out))
        return out

    def advance(self, channels: torch.Tensor, log_decay: torch.Tensor, rate: torch.Tensor, out: torch.Tensor) -> None:
        (histories, states), ops, inputs = self.cache, self.context.ops, self.context.inputs
        convolved = self.convolved(channels)
        ops.causal_convolution(
            channels, self.convolution.weight[:, 0], self.convolution.bias, histories, inputs, convolved
        )
        ops.linear_recurrence(
            *self.split(convolved), log_decay, rate, states, inputs, out, delta=self.delta, skip=self.skip
        )

    def convolved(self, channels: torch.Tensor) -> torch.Tensor:
        """The buffer for the convolution's output."""
        return self.context.workspace.get("recurrent.convolved", channels.shape, channels.dtype)

    def split(self, convolved: torch.Tensor) -> list[torch.Tensor]:
        """Queries, keys and values, each [tokens, heads, size]."""
        order = 1 if self.delta else -1
        shapes = [self.keys, self.keys, self.values][::order]
        parts = convolved.split([heads.number * heads.size for heads in shapes], 1)
        return [part.unflatten(1, heads) for part, heads in zip(parts, shapes, strict=True)][::order]

    def _kept(self, given: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        """Through the workspace, or every layer of every captured size would pin inputs of its own."""
        get = self.context.workspace.get
        return [get(f"recurrent.in.{index}", part.shape, part.dtype).copy_(part) for index, part in enumerate(given)]
