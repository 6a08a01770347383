import pytest

import canary_matrix as matrix
from moeval import AccuracySuite, Stack, Task
from quantized import rows

HOPPER = pytest.mark.gpu(min_sm=90)
SLOW_WITH_DRIFT = [row for row in matrix.ON_CPU if "single" not in row]


def tasks(samples=None):
    return Task("canary_choice", samples=samples), Task("canary_math", samples=samples)


def marks_on_cpu(row):
    return [pytest.mark.slow] if row in SLOW_WITH_DRIFT else []


def check_row(gate, row, device, *chosen, **options):
    engine = gate.check(Stack(**matrix.settings_of(row, device)), *chosen, **options).engine
    assert engine.not_exercised == []
    assert matrix.counters_of(row) <= set(engine.counters)


class TestCanaryMoE(AccuracySuite):
    model = "canary"

    def test_default(self, gate):
        gate.check(Stack(), *tasks(256))

    @pytest.mark.slow
    def test_float32(self, gate):
        gate.check(Stack(dtype="float32"), Task("canary_math", samples=128))

    @pytest.mark.parametrize(
        ("device", "dtype"),
        [pytest.param("cpu", "float32", marks=pytest.mark.slow), pytest.param("cuda", "bfloat16", marks=HOPPER)],
    )
    def test_ngram_drafts(self, gate, device, dtype):
        drafts = {"decoding_type": "NGram", "max_draft_len": 3}
        result = gate.check(
            Stack(device=device, dtype=dtype, speculative_config=drafts), Task("canary_math", samples=16)
        )
        [length] = [finding for finding in result.tasks["canary_math"].stated if finding.label == "acceptance"]
        assert length.could_fail
        assert result.engine.counters["probe_drafts"]

    @HOPPER
    @pytest.mark.parametrize(
        ("backend", "graphs"),
        [("triton", True), ("triton", False), ("grouped", True), ("grouped", False), ("vanilla", False)],
    )
    def test_bf16(self, gate, backend, graphs):
        result = gate.check(Stack(moe_backend=backend, cuda_graph_config={"enabled": graphs}), *tasks())
        assert ("graph_replays" in result.engine.counters) == graphs

    @pytest.mark.parametrize("row", [pytest.param(row, marks=marks_on_cpu(row)) for row in matrix.ON_CPU])
    def test_pairs_on_cpu(self, gate, row):
        check_row(gate, row, "cpu", Task("canary_math", samples=16), checks=("score", "paired", "drift", "audit"))

    @pytest.mark.parametrize("row", [row for row in SLOW_WITH_DRIFT if "fp8" not in row or "dp2" in row])
    def test_items_alone_on_cpu(self, gate, row):
        samples = 64 if "dp2" in row else 32  # each rank's share must fill a step
        check_row(gate, row, "cpu", Task("canary_math", samples=samples), checks=("score", "paired"))

    @HOPPER
    @pytest.mark.parametrize("row", matrix.ON_GPU)
    def test_pairs_on_gpu(self, gate, row):
        check_row(gate, row, "cuda", *tasks(256))

    @pytest.mark.gpu(count=2)
    @pytest.mark.parametrize("attention_dp", [False, True])
    def test_nccl(self, gate, attention_dp):
        gate.check(Stack(tp_size=2, enable_attention_dp=attention_dp, distributed_backend="nccl"), *tasks(256))


class TestCanaryFormats(AccuracySuite):
    model = "canary"
    references = rows.REFERENCES

    def check(self, gate, name, row, device, samples):
        model = rows.model_of(name)
        self.model, self.path = model.name, model.path
        stack = Stack(**matrix.settings_of(row, device) | rows.ROWS[name].settings)
        result = gate.check(stack, Task("canary_math", samples=samples), checks=("score", "paired", "drift", "audit"))
        counters = result.engine.counters
        assert result.engine.not_exercised == []
        assert matrix.counters_of(row) <= set(counters)
        assert ("moe_calls" in counters) == (result.precision.quant_algo is None)
        assert ("emulated_fp4_calls" in counters) == (name in ("nvfp4+kv", "nvfp4-on-load", "mixed"))

    @HOPPER
    @pytest.mark.parametrize("name", rows.ROWS)
    def test_every_feature(self, gate, name):
        self.check(gate, name, matrix.EVERY_FEATURE, "cuda", 256)

    @HOPPER
    @pytest.mark.parametrize("name", matrix.FORMATS_ON_RANKS)
    def test_two_ranks(self, gate, name):
        self.check(gate, name, matrix.FORMATS_ON_RANKS[name], "cuda", 64)

    @pytest.mark.slow
    @pytest.mark.parametrize("name", matrix.FORMATS_ON_CPU)
    def test_on_cpu(self, gate, name):
        self.check(gate, name, matrix.FORMATS_ON_CPU[name], "cpu", 16)
