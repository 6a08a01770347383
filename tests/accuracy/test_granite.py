import pytest

from moeval import GSM8K, MMLU, AccuracySuite, Stack


@pytest.mark.nightly
class TestGraniteMoE(AccuracySuite):
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"

    @pytest.mark.parametrize("backend", ["grouped", pytest.param("triton", marks=pytest.mark.gpu(min_sm=80))])
    def test_bf16(self, gate, backend):
        gate.check(Stack(moe_backend=backend), MMLU(samples=570), GSM8K(samples=128))
