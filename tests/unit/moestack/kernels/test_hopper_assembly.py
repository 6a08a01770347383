import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_product_is_left_running_while_its_registers_are_overwritten():
    script = Path(__file__).parents[3] / "hopper_assembly.py"
    variables = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.run([sys.executable, script], env=variables, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert any(kernel["from_registers"] for kernel in kernels)
    assert any(kernel["left_running"] for kernel in kernels)
    assert [kernel["case"] for kernel in kernels if kernel["from_registers"] and kernel["left_running"]] == []
