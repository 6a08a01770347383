"""A checkpoint's tensors by what they are for, and an account of those that nothing took."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moestack.architecture import ExpertLayout
from moestack.errors import InvalidConfig
from moestack.loading.files import respelt, text_tensors
from moestack.quant.fp8 import BLOCK, FP8, dequantize

_ROUTED = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?(?:experts\.(.+)|((?:input|output)_linear\..+))")
_SCALE = "_scale_inv"
_RECOMPUTED = (r"rotary_emb\.\w*inv_freq$", r"(^|\.)position_ids$")
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Matrix(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None


class Tensors:
    def __init__(self, folder: Path, config: Any, ignorable: Iterable[str] = ()) -> None:
        """`ignorable` are the patterns of names that the model's class is known to have no use for."""
        self.folder = folder
        self.all = text_tensors(folder, config)
        self._ignorable = re.compile("|".join([*_RECOMPUTED, *ignorable]))
        self._taken: set[str] = set()
        self._routed: dict[tuple[int, str], str] = {}
        for name in self.all:
            if match := _ROUTED.fullmatch(name):
                self._routed[int(match[1]), respelt(match[2] or match[3]).replace(".weight", "")] = name

    def state(self, dtype: torch.dtype, *, with_experts: bool) -> dict[str, torch.Tensor]:
        """For transformers' loader, with those experts that have been read if `with_experts`.

        Only routed experts run in FP8, so other FP8 weights are scaled back.
        """
        state = {}
        for name, tensor in self.all.items():
            if name.endswith(_SCALE) or (_ROUTED.fullmatch(name) and not (with_experts and name in self._taken)):
                continue
            if tensor.dtype not in (*_PLAIN, FP8) and self._ignorable.search(name):
                continue
            scale = self._checked_scale(name, tensor, self.all.get(name + _SCALE))
            state[name] = tensor if scale is None else dequantize(tensor, scale).to(dtype)
            self._taken.update([name] if scale is None else [name, name + _SCALE])
        return state

    def refuse_unused(self, unexpected: Iterable[str]) -> None:
        """`unexpected` are the names in `state` that transformers found no place for."""
        left = {*unexpected, *self.all.keys() - self._taken}
        if unused := sorted(name for name in left if not self._ignorable.search(name)):
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise InvalidConfig(f"{self.folder}: the model that config.json describes has no use for {unused[0]}{more}")

    def expert(
        self, layer: int, expert: int, count: int, size: int, intermediate_size: int, layout: ExpertLayout
    ) -> list[Matrix]:
        """Gate, up and down, whether the checkpoint stacks its experts or not."""
        rising, falling = (intermediate_size, size), (size, intermediate_size)
        if (layer, "gate_up_proj") not in self._routed:
            shapes = {"gate_proj": rising, "up_proj": rising, "down_proj": falling}
            return [
                self._matrix(layer, f"{expert}.{name}", shape, biased=layout.biased) for name, shape in shapes.items()
            ]
        weight, scale, bias = self._of_stack(
            layer, "gate_up_proj", (count, 2 * intermediate_size, size), expert, layout
        )
        if scale is not None and (layout.interleaved or intermediate_size % BLOCK):
            raise InvalidConfig(f"{self.folder}: its FP8 blocks span gate and up; store the two as separate matrices")
        halves = [slice(intermediate_size), slice(intermediate_size, None)]
        if layout.interleaved:
            halves = [slice(0, None, 2), slice(1, None, 2)]
        gate, up = (
            Matrix(weight[rows], None if scale is None else scale.chunk(2)[part], None if bias is None else bias[rows])
            for part, rows in enumerate(halves)
        )
        return [gate, up, self._of_stack(layer, "down_proj", (count, *falling), expert, layout)]

    def _of_stack(self, layer: int, name: str, shape: tuple[int, ...], expert: int, layout: ExpertLayout) -> Matrix:
        weight, scale, bias = self._matrix(layer, name, shape, biased=layout.biased, transposed=layout.transposed)
        return Matrix(weight[expert], *(None if part is None else part[expert] for part in (scale, bias)))

    def _matrix(
        self, layer: int, name: str, shape: tuple[int, ...], *, biased: bool, transposed: bool = False
    ) -> Matrix:
        weight = self._take(layer, name, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        weight = weight.mT if transposed else weight
        stored = self._routed.get((layer, name + _SCALE), "")
        scale = self._checked_scale(f"layer {layer}'s experts.{name}", weight, self.all.get(stored))
        if scale is not None:
            self._taken.add(stored)
        return Matrix(weight, scale, self._take(layer, f"{name}_bias", shape[:-1]) if biased else None)

    def _take(self, layer: int, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        where = f"layer {layer}'s experts.{name}"
        if (stored := self._routed.get((layer, name))) is None:
            raise InvalidConfig(f"the checkpoint in {self.folder} lacks {where}")
        if (tensor := self.all[stored]).shape != shape:
            raise InvalidConfig(f"{self.folder}: {where} is {tuple(tensor.shape)}, and config.json says {shape}")
        self._taken.add(stored)
        return tensor

    def _checked_scale(self, name: str, weight: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | None:
        if weight.dtype in _PLAIN:
            return None
        if weight.dtype != FP8:
            raise InvalidConfig(
                f"{self.folder}: {name} is stored as {_name(weight.dtype)}, which the stack does not decode"
            )
        blocks = (*weight.shape[:-2], *(-(-side // BLOCK) for side in weight.shape[-2:]))
        if scale is None or scale.shape != blocks or not scale.is_floating_point():
            raise InvalidConfig(f"the checkpoint in {self.folder} lacks a scale for each 128×128 block of {name}")
        return scale.float()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
