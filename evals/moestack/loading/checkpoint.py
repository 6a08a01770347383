"""A checkpoint's tensors by name, mapped from disk and not yet read."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from moestack.errors import Refused
from moestack.moe.weights import BLOCK, FP8
from moestack.twins.fp8 import dequantize

_ROUTED = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?(?:experts\.(.+)|((?:input|output)_linear\..+))")
# Mixtral's and Granite's names for the experts' matrices.
_SYNONYMS = {
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
}
_SCALE = "_scale_inv"


class Matrix(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None


class Tensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.all: dict[str, torch.Tensor] = {}
        for file in sorted(folder.glob("*.safetensors")):
            # A multimodal checkpoint keeps the text model one level down.
            self.all |= {name.replace(".language_model.", ".", 1): t for name, t in load_file(file).items()}
        self._routed = {}
        for name, tensor in self.all.items():
            if match := _ROUTED.fullmatch(name):
                words = [_SYNONYMS.get(word, word) for word in (match[2] or match[3]).split(".")]
                self._routed[int(match[1]), ".".join(words).replace(".weight", "")] = tensor

    def state(self, dtype: torch.dtype, *, with_experts: bool) -> dict[str, torch.Tensor]:
        """For transformers' loader. Only routed experts run in FP8, so other FP8 weights are scaled back."""
        state = {}
        for name, tensor in self.all.items():
            if name.endswith(_SCALE) or (_ROUTED.fullmatch(name) and not with_experts):
                continue
            scale = self._checked_scale(name, tensor, self.all.get(name + _SCALE))
            state[name] = tensor if scale is None else dequantize(tensor, scale).to(dtype)
        return state

    def expert(self, layer: int, expert: int, size: int, width: int, *, gpt_oss: bool) -> list[Matrix]:
        """Gate, up and down, whether the checkpoint stacks its experts or not."""
        if (layer, "gate_up_proj") not in self._routed:
            shapes = {"gate_proj": (width, size), "up_proj": (width, size), "down_proj": (size, width)}
            return [self._matrix(layer, f"{expert}.{name}", shape) for name, shape in shapes.items()]
        weight, scale, bias = self._matrix(layer, "gate_up_proj", (2 * width, size), expert, gpt_oss)
        if scale is not None and (gpt_oss or width % BLOCK):
            raise Refused(f"{self.folder}: its FP8 blocks span gate and up; store the two as separate matrices")
        halves = [slice(0, None, 2), slice(1, None, 2)] if gpt_oss else [slice(width), slice(width, None)]
        gate, up = (
            Matrix(weight[rows], None if scale is None else scale.chunk(2)[part], None if bias is None else bias[rows])
            for part, rows in enumerate(halves)
        )
        return [gate, up, self._matrix(layer, "down_proj", (size, width), expert, gpt_oss)]

    def _matrix(
        self, layer: int, name: str, shape: tuple[int, int], index: int | None = None, gpt_oss: bool = False
    ) -> Matrix:
        def find(suffix: str, *, needed: bool) -> torch.Tensor | None:
            tensor = self._routed.get((layer, name + suffix))
            if tensor is not None and (index is None or index < len(tensor)):
                return tensor if index is None else tensor[index]
            if needed:
                which = "" if index is None else f" for expert {index}"
                raise Refused(f"the checkpoint in {self.folder} lacks layer {layer}'s experts.{name}{suffix}{which}")
            return None

        weight, where = find("", needed=True), f"layer {layer}'s experts.{name}"
        assert weight is not None
        weight = weight.mT if gpt_oss else weight
        if weight.shape != shape:
            raise Refused(f"{self.folder}: {where} is {tuple(weight.shape)}, and config.json says {shape}")
        return Matrix(
            weight, self._checked_scale(where, weight, find(_SCALE, needed=False)), find("_bias", needed=gpt_oss)
        )

    def _checked_scale(self, name: str, weight: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | None:
        if weight.dtype != FP8:
            return None
        if scale is None or scale.shape != tuple(-(-side // BLOCK) for side in weight.shape):
            raise Refused(f"the checkpoint in {self.folder} lacks a scale for each 128×128 block of {name}")
        return scale.float()
