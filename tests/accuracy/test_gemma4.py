import pytest

from moeval import GSM8K, MMLU, AccuracySuite, Stack


@pytest.mark.nightly
@pytest.mark.gpu(memory_gb=80)
class TestGemma4MoE(AccuracySuite):
    model = "google/gemma-4-26B-A4B-it"
    config = "configs/gemma4_moe.yaml"

    def test_bf16(self, gate):
        gate.check(Stack(), MMLU(), GSM8K())
