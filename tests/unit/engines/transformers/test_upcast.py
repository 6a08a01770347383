import pytest
import torch
from torch.nn import functional

from moestack import matmul
from moeval.engines.transformers.upcast import for_prefill


@pytest.fixture(autouse=True)
def emulated_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    torch.manual_seed(0)


def assert_rounded_alike(widened, plain):
    torch.testing.assert_close(widened, plain, rtol=2**-7, atol=1e-4)
    assert (widened == plain).float().mean() > 0.99


def test_a_upcast_linear_layer_rounds_as_torch_does():
    inputs, weight, bias = (torch.randn(shape).bfloat16() for shape in ((40, 64), (48, 64), (48,)))
    plain = functional.linear(inputs, weight, bias)
    assert_rounded_alike(matmul.linear(inputs, weight, bias), plain)
    with for_prefill(torch.zeros(1, 40)):
        assert_rounded_alike(functional.linear(inputs, weight, bias), plain)


def test_a_upcast_grouped_matmul_rounds_as_torch_does():
    inputs, weights = torch.randn(80, 64).bfloat16(), torch.randn(3, 48, 64).bfloat16()
    ends = torch.tensor([30, 30, 80], dtype=torch.int32)
    plain = functional.grouped_mm(inputs, weights.mT, offs=ends)
    assert_rounded_alike(matmul.grouped_linear(inputs, weights, ends), plain)
    with for_prefill(torch.zeros(1, 80)):
        assert_rounded_alike(functional.grouped_mm(inputs, weights.mT, offs=ends), plain)
