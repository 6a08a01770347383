"""Tile sizes for the experts' matmuls. They come from a table: a run never autotunes."""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

import torch

from moestack.kernels.launching import is_hopper
from moestack.quant.fp8 import BLOCK
from moestack.weights import Projection

TABLE = Path(__file__).with_name("hopper_tiles.json")  # written by benchmarks/tune_tiles.py


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool
    tma: bool = False  # Hopper's tensor memory accelerator fetches the operands
    tail: int = 0  # an expert's last rows take a tile this tall, if they fit
    persistent: bool = False  # the persistent kernel is faster still, where it can run


# For weights that are decoded in the matmul, by the most rows of an average expert that each serves.
PACKED = [
    (12, Tile(16, 128, 128, warps=4, stages=3, swap=True)),
    (24, Tile(32, 128, 64, warps=4, stages=4, swap=True)),
    (64, Tile(64, 128, 64, warps=4, stages=3, swap=True)),
    (math.inf, Tile(128, 128, 64, warps=4, stages=3, swap=True)),
]


class Problem(NamedTuple):
    itemsize: float  # of a weight
    gated: bool
    rows: float  # of an average expert
    units: int
    depth: int


def problem_of(projection: Projection, pairs: int, *, gated: bool) -> Problem:
    (experts, units, depth), stored = projection.shape, projection.stacked
    return Problem(stored.itemsize * stored.shape[2] / depth, gated, pairs / experts, units, depth)


def choose_tile(projection: Projection, pairs: int, *, gated: bool) -> Tile:
    return _choose(projection.stacked.device, problem_of(projection, pairs, gated=gated))


@functools.lru_cache(maxsize=4096)
def _choose(device: torch.device, problem: Problem) -> Tile:
    return (tuned_tile(problem) if is_hopper(device) else None) or default_tile(problem)


def tuned_tile(problem: Problem) -> Tile | None:
    aligned = problem.depth * problem.itemsize % 16 == 0  # as TMA copies need
    usable = [(tuned, tile) for tuned, tile in table() if tuned[:2] == problem[:2] and (aligned or not tile.tma)]
    return min(usable, key=lambda entry: _distance(entry[0], problem))[1] if usable else None


def default_tile(problem: Problem) -> Tile:
    """Needs at most 72 KB of shared memory, which every card since Ampere has."""
    rows = 16 if problem.rows <= 12 else 32 if problem.rows <= 24 else 64
    depth = int(BLOCK / problem.itemsize)  # FP8 must step by its scale blocks
    return Tile(rows, 64 if rows == 16 else 128, depth, warps=4, stages=3, swap=False)


def packed_tile(projection: Projection, out: torch.Tensor) -> Tile:
    """Weights are decoded once for each tile of rows, so those are as tall as the experts' loads allow."""
    assert projection.format is not None
    tile = next(tile for most, tile in PACKED if len(out) / projection.shape[0] <= most)
    if projection.groups is not None or out.itemsize == 4:  # a scale for every weight, or float32, fills the registers
        return Tile(min(tile.rows, 64), 64, 32, warps=4, stages=3, swap=True)
    if not is_hopper(out.device):
        return Tile(min(tile.rows, 64), 64, 64, warps=4, stages=3, swap=True)
    return tile._replace(depth=128, stages=3) if projection.format.multiplies_in_fp8 and tile.rows <= 64 else tile


def _distance(tuned: Problem, wanted: Problem) -> float:
    rows, units, depth = (abs(math.log(a / b)) for a, b in zip(tuned[2:], wanted[2:], strict=True))
    return 3 * rows + units + depth


@functools.cache
def table() -> list[tuple[Problem, Tile]]:
    return [(Problem(*problem), Tile(*tile)) for problem, tile in json.loads(TABLE.read_text())]
