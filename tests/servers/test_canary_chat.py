"""canary-chat on vLLM and llama.cpp."""

import json

import pytest

from moeval.canary import chat
from servers import launch, running

MODEL = chat.NAME
CONFIG = running.stated(MODEL, "config")
OTHER_BASE = CONFIG["rope_theta"] / 2


def assert_named(result, kind):
    assert (result.outcome, result.causes[0].kind) == ("REGRESSION", kind)


def assert_healthy(check, server):
    result = check(server)
    assert (result.outcome, running.confirmed(result, server)) == ("PASS", True)


@launch.needs_llama
class TestLlama:
    def test_an_expert_too_few_is_named(self, check, tmp_path):
        fewer = f"qwen3moe.expert_used_count=int:{CONFIG['num_experts_per_tok'] - 1}"
        with running.llama(MODEL, tmp_path, "--override-kv", fewer) as server:
            assert_named(check(server, fail_fast=True), "top_k")

    def test_another_rope_base_is_named(self, check, tmp_path):
        with running.llama(MODEL, tmp_path, "--rope-freq-base", OTHER_BASE) as server:
            assert_named(check(server, fail_fast=True), "rope")

    def test_a_wrong_template_is_named(self, check, tmp_path):
        with running.llama(MODEL, tmp_path, "--chat-template-file", running.wrong_template(MODEL, tmp_path)) as server:
            assert_named(check(server, checks=("chat",)), "template")

    @pytest.mark.parametrize("precision", ["f32", *(pytest.param(p, marks=launch.takes_long) for p in ("f16", "bf16"))])
    def test_healthy_llama_passes(self, check, tmp_path, precision):
        with running.llama(MODEL, tmp_path, precision=precision) as server:
            assert_healthy(check, server)


@launch.needs_vllm
def test_another_rope_base_on_vllm_is_named(check, tmp_path):
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": OTHER_BASE}})
    with running.vllm(MODEL, tmp_path, "--hf-overrides", rope) as server:
        assert_named(check(server, fail_fast=True), "rope")


@launch.needs_vllm
class TestHealthyVllm:
    @pytest.fixture(scope="class", params=["float32", pytest.param("bfloat16", marks=launch.takes_long)])
    def vllm(self, request, tmp_path_factory):
        """A CPU without bfloat16 instructions is faster in float32, whose row also has the lower noise floor."""
        with running.vllm(MODEL, tmp_path_factory.mktemp("healthy"), dtype=request.param) as server:
            yield server

    @pytest.mark.parametrize("time", range(1, 6))
    def test_healthy_vllm_passes(self, check, vllm, time):
        assert_healthy(check, vllm)
