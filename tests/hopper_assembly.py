"""Compiles the experts' kernels for Hopper without a GPU, and prints how each waits for its matrix instructions."""

import json
import re
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

import packed_cases
from moestack.kernels import launching, tiles
from moestack.kernels.experts import launch_matmul
from moestack.quant import FORMATS

FORMAT_OF = {2: None, 1: "FP8_BLOCK_SCALES", 0.5: "W4A16_NVFP4"}


def assembly(name, tile):
    weights = packed_cases.expert_weights(FORMATS.get(name), 2, 256, 128, torch.bfloat16)
    inputs, scales = packed_cases.reference.quantize_inputs(torch.zeros(4, 256, dtype=torch.bfloat16), weights.gate_up)
    order, out = torch.zeros(4, dtype=torch.int32), torch.zeros(4, 128, dtype=torch.bfloat16)
    compiled, run = [], jit.JITFunction.run

    def only_compile(self, *arguments, **options):
        compiled.append(run(self, *arguments, **options | {"warmup": True}))

    with mock.patch.object(jit.JITFunction, "run", only_compile), mock.patch.object(launching, "is_hopper", bool):
        launch_matmul(tile, inputs, scales, weights.gate_up, weights.activation, order, order, out)
    return compiled[-1].asm["ptx"]


if __name__ == "__main__":
    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0))
    chosen = {(FORMAT_OF[problem.itemsize], tile._replace(persistent=False)) for problem, tile in tiles.table()}
    for name, tile in sorted(
        chosen | {(name, tile) for name in ("W8A16", "W4A16") for _, tile in tiles.PACKED}, key=str
    ):
        code = assembly(name, tile)
        from_registers = bool(re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", code))
        left_running = max(map(int, re.findall(r"wgmma\.wait_group\S* (\d+)", code)), default=0)
        print(json.dumps({"case": f"{name} {tile}", "from_registers": from_registers, "left_running": left_running}))
