"""Rewrites the table of tile sizes for Hopper: `python benchmarks/tune_tiles.py`, and `--only FORMAT` for a part."""

import itertools
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import typer
from triton.runtime.errors import OutOfResources

import card
from layers import SHAPES, Shape, random_tokens, random_weights
from moestack import kernels, reference
from moestack.kernels.experts import launch_matmul
from moestack.kernels.tiles import TABLE, Problem, Tile, problem_of, table
from moestack.weights import ExpertWeights

TOKENS = (1, 16, 256, 512, 1024, 2048, 8192)
BLOCKS, NIBBLES = "FP8_BLOCK_SCALES", "W4A16_MXFP4"
TUNED = {"bf16": list(SHAPES), BLOCKS: list(SHAPES)[:4], NIBBLES: ["Qwen3-30B", "gpt-oss-120b"]}
PERSISTENT = Tile(128, 256, 128, 8, 3, swap=False, persistent=True)
# As `Tile`: rows, columns, depth, warps, stages and swap, and then TMA and the tail.
CANDIDATES = {
    "bf16": [
        (16, 64, 128, 4, 4, 1), (16, 64, 256, 4, 4, 1), (16, 128, 128, 4, 3, 1), (16, 128, 128, 4, 5, 1),
        (32, 64, 128, 4, 4, 1), (32, 128, 64, 4, 4, 1),
        (64, 128, 64, 4, 3, 0), (64, 128, 64, 4, 3, 0, 1, 16), (64, 128, 64, 4, 4, 0, 1), (64, 256, 64, 8, 4, 0),
        (128, 128, 64, 4, 3, 0, 1, 64), (128, 256, 64, 8, 4, 0, 0, 64), (128, 256, 64, 8, 4, 0, 1, 64),
        (256, 128, 64, 8, 4, 0, 1, 128),
    ],
    BLOCKS: [
        (16, 32, 128, 4, 5, 0), (16, 64, 128, 4, 5, 0), (16, 128, 128, 4, 4, 1), (16, 128, 128, 4, 6, 1),
        (16, 128, 128, 4, 8, 1, 1), (32, 128, 128, 4, 3, 1), (32, 128, 128, 4, 4, 1), (64, 128, 128, 4, 4, 0),
        (64, 128, 128, 4, 3, 0, 1), (64, 128, 128, 4, 4, 0, 1), (128, 128, 128, 4, 3, 0, 1),
        (128, 256, 128, 8, 3, 0, 1),
    ],
    NIBBLES: [
        (16, 64, 128, 4, 4, 1), (16, 128, 128, 4, 3, 1), (16, 128, 128, 4, 4, 1), (16, 128, 128, 8, 5, 1),
        (32, 128, 128, 4, 4, 1), (64, 128, 128, 4, 3, 1, 0, 16), (128, 128, 128, 4, 3, 1, 0, 32),
        (128, 256, 128, 8, 4, 1, 0, 32), (256, 128, 128, 8, 3, 1, 0, 32),
    ],
}  # fmt: skip


def weights_of(shape: Shape, name: str) -> ExpertWeights:
    return random_weights(shape, None if name == "bf16" else name)


def matmuls(
    shape: Shape, weights: ExpertWeights, tokens: int, *, skewed: bool = False
) -> Iterator[tuple[Problem, list[Any]]]:
    """The layer's two matmuls, each with its arguments. The last is the output, holding the right answer."""
    values, ids, _ = random_tokens(shape, tokens, skewed=skewed)
    order, starts = kernels.group_by_expert(ids, shape.experts) if tokens > 1 else (None, ids[0])
    for projection, activation, outputs in (
        (weights.gate_up, weights.activation, shape.intermediate_size),
        (weights.down, None, shape.hidden),
    ):
        operand = reference.quantize_inputs(values, projection)
        values = values.new_empty(ids.numel(), outputs)
        arguments = [*operand, projection, activation, order, starts, values]
        reference.expert_matmul(*arguments)
        yield problem_of(projection, ids.numel(), gated=activation is not None), arguments


def compile_tile(name: str, tile: Tile) -> bool:
    """Fills Triton's cache on disk, for depths that the tile divides and those that it does not."""
    try:
        for shape in (Shape(2, 1, 256, 256), Shape(2, 1, 192, 192)):
            for tokens in (1, 2) if tile.rows == 16 else (2,):
                for _, arguments in matmuls(shape, weights_of(shape, name), tokens):
                    launch_matmul(tile, *arguments)
    except OutOfResources:
        return False
    return True


def seconds(problem: Problem, arguments: list[Any], tile: Tile) -> float:
    *inputs, expected = arguments
    out = torch.zeros_like(expected)
    time = card.seconds(partial(launch_matmul, tile, *inputs, out), graph=False, repeats=5)
    if not (out - expected).float().norm() < 0.02 * expected.float().norm():
        raise AssertionError(f"{tile} gives a wrong result on {problem}")
    return time


def fastest(shape: Shape, weights: ExpertWeights, tokens: int, tiles: list[Tile]) -> Iterator[tuple[Problem, Tile]]:
    """For each matmul, over even and skewed routing together."""
    routings = matmuls(shape, weights, tokens), matmuls(shape, weights, tokens, skewed=True)
    for (problem, even), (_, skewed) in zip(*routings, strict=True):
        tallest = 16 if problem.rows <= 4 else 4 * problem.rows
        fitting = [tile for tile in tiles if min(problem.rows, 128) / 2 <= tile.rows <= tallest]
        timed = sorted((seconds(problem, even, tile) + seconds(problem, skewed, tile), tile) for tile in fitting)
        print(*problem, *(f"{5e5 * time:.1f}us{list(map(int, tile))}" for time, tile in timed))
        best = next(tile for _, tile in timed if not tile.persistent)
        yield problem, best._replace(persistent=timed[0][1].persistent)


def compiled(names: list[str]) -> list[tuple[str, Tile]]:
    candidates = [(name, PERSISTENT) for name in names if name != NIBBLES]
    candidates += [(name, Tile(*t[:5], *map(bool, t[5:7]), *t[7:])) for name in names for t in CANDIDATES[name][::-1]]
    with ProcessPoolExecutor(min(12, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        return list(itertools.compress(candidates, pool.map(compile_tile, *zip(*candidates, strict=True))))


def tune(name: str, tiles: list[Tile]) -> None:
    entries = []
    for shape in TUNED[name]:
        weights = weights_of(SHAPES[shape], name)
        entries += [entry for tokens in TOKENS for entry in fastest(SHAPES[shape], weights, tokens, tiles)]
    entries += [entry for entry in table() if entry[0].itemsize != entries[0][0].itemsize]
    TABLE.write_text("[\n" + ",\n".join(map(json.dumps, sorted(entries))) + "\n]\n")
    table.cache_clear()


def main(only: str = "") -> None:
    candidates = compiled(names := [only] if only else list(TUNED))
    for name in names:
        tune(name, [tile for its, tile in candidates if its == name])


if __name__ == "__main__":
    typer.run(main)
