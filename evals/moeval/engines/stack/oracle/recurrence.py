"""Judges one head of a recurrent layer over some tokens of a sequence, a token at a time, in float64."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

# Of |query| × |state|, for the products inside a kernel: a 16-bit run rounds the state to bfloat16 for them.
_IN_FLOAT32, _IN_16_BITS = 2e-5, 2**-8
_UNDERFLOW = 1e-6


class Head(NamedTuple):
    """Its channels are the query's, the key's and the value's, in that order."""

    weight: np.ndarray  # [channels, taps]
    bias: np.ndarray
    skip: float
    key_size: int
    delta: bool
    eps: float  # of the run's dtype


class Memory(NamedTuple):
    history: np.ndarray  # [taps − 1, channels]
    state: np.ndarray  # [key size, value size]
    written: float = 0.0  # the squared size of all that is in the state, before any of it cancelled

    @classmethod
    def empty(cls, head: Head) -> "Memory":
        channels, taps = head.weight.shape
        return cls(np.zeros((taps - 1, channels)), np.zeros((head.key_size, channels - 2 * head.key_size)))


class Tokens(NamedTuple):
    """What the layer took and gave, a row a token."""

    channels: np.ndarray
    convolved: np.ndarray
    log_decay: np.ndarray
    rate: np.ndarray
    output: np.ndarray


@np.errstate(all="ignore")
def follow(
    head: Head, start: Memory, tokens: Tokens, keep: Container[int] = ()
) -> tuple[np.ndarray, dict[int, Memory]]:
    """Errors over the most that rounding explains, as [rows, convolution and recurrence], and the memory at `keep`."""
    taps = head.weight.shape[1]
    inputs = np.concatenate([start.history, tokens.channels])
    terms = np.lib.stride_tricks.sliding_window_view(inputs, taps, 0) * head.weight
    total, size = terms.sum(2) + head.bias, np.abs(terms).sum(2) + np.abs(head.bias)
    limit = (2 * head.eps + _IN_FLOAT32) * size + _UNDERFLOW
    of_convolution = (np.abs(tokens.convolved - total / (1 + np.exp(-total))) / limit).max(1)

    queries, keys, values = np.split(tokens.convolved, [head.key_size, 2 * head.key_size], 1)
    if head.delta:
        queries, keys = (part / np.sqrt((part**2).sum(1, keepdims=True) + 1e-6) for part in (queries, keys))
        queries = queries / head.key_size**0.5
    state, written = start.state, max(start.written, (start.state**2).sum())
    expected, reach, kept = head.skip * values, np.empty(len(values)), {}
    for row, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        decay, rate = np.exp(tokens.log_decay[row, 0]), tokens.rate[row, 0]
        known = key @ state * decay if head.delta else np.zeros_like(value)
        state = state * decay + np.outer(key * rate, value - known)
        written = written * decay**2 + rate**2 * (key @ key) * (value @ value + known @ known)
        expected[row] += query @ state
        reach[row] = np.sqrt((query @ query) * max(written, np.vdot(state, state)))
        if row in keep:
            kept[row] = Memory(inputs[row + 1 : row + taps], state, written)
    sizes = np.linalg.norm(expected, axis=1) + abs(head.skip) * np.linalg.norm(values, axis=1)
    limit = (_IN_16_BITS if head.eps > _IN_FLOAT32 else _IN_FLOAT32) * reach + head.eps * sizes + _UNDERFLOW
    of_recurrence = np.linalg.norm(tokens.output - expected, axis=1) / limit
    return np.nan_to_num(np.stack([of_convolution, of_recurrence], 1), nan=np.inf), kept
