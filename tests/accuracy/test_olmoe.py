import pytest

from moeval import GSM8K, MMLU, AccuracySuite, Stack


@pytest.mark.nightly
@pytest.mark.gpu(memory_gb=24)
class TestOlmoeMoE(AccuracySuite):
    """It has no reference until someone measures one: run it with --moeval-no-reference, or refresh it."""

    model = "allenai/OLMoE-1B-7B-0924"
    config = "configs/olmoe.yaml"

    def test_bf16(self, gate):
        gate.check(Stack(), MMLU(), GSM8K())
