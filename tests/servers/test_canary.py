"""The first canary, a Gemma 4, on vLLM and llama.cpp, and one of them judged against the other."""

import json

import pytest

from moeval import canary
from servers import launch, running

MODEL = canary.NAME
FEWER = running.stated(MODEL, "config")["top_k_experts"] - 1
AGAINST_A_BASELINE = ("score", "paired", "drift")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with running.llama(MODEL, tmp_path_factory.mktemp("llama")) as server:
        yield server


@launch.needs_vllm
class TestFaultyVllm:
    """The two faults show in different checks, so one start serves both."""

    @pytest.fixture(scope="class")
    def vllm(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("faulty")
        flags = ["--hf-overrides", json.dumps({"top_k_experts": FEWER})]
        with running.vllm(MODEL, folder, *flags, "--chat-template", running.wrong_template(MODEL, folder)) as server:
            yield server

    def test_a_wrong_template_is_named(self, check, vllm):
        result = check(vllm, checks=("chat",))
        assert (result.outcome, result.causes[0].kind) == ("REGRESSION", "template")

    def test_an_expert_too_few_is_named(self, check, vllm):
        result = check(vllm, fail_fast=True)
        assert (result.outcome, result.causes[0].kind) == ("REGRESSION", "top_k")

    @launch.needs_llama
    def test_an_expert_too_few_fails_against_a_baseline(self, check, vllm, llama):
        result = check(vllm, baseline=llama, checks=AGAINST_A_BASELINE)
        assert (result.outcome, "drift" in result.tasks["canary_math"].failed_checks) == ("REGRESSION", True)


@launch.needs_vllm
class TestHealthyVllm:
    @pytest.fixture(scope="class")
    def vllm(self, tmp_path_factory):
        with running.vllm(MODEL, tmp_path_factory.mktemp("healthy")) as server:
            yield server

    @launch.needs_llama
    def test_other_kernels_pass_against_a_baseline(self, check, vllm, llama):
        result = check(vllm, baseline=llama, checks=AGAINST_A_BASELINE)
        assert (result.outcome, len(result.tasks["canary_math"].drift)) == ("PASS", 2)

    def test_healthy_vllm_passes(self, check, vllm):
        result = check(vllm)
        assert (result.outcome, running.confirmed(result, vllm)) == ("PASS", True)


@launch.needs_llama
def test_healthy_llama_passes(check, llama):
    result = check(llama)
    assert (result.outcome, running.confirmed(result, llama)) == ("PASS", True)


@launch.needs_llama
def test_llamas_own_sampling_defaults_are_named(check, tmp_path):
    """This checkpoint states none. canary-chat's temperature and top-p happen to be llama-server's."""
    with running.llama(MODEL, tmp_path, own_defaults=True) as server:
        result = check(server, checks=("decoding",))
    assert (result.outcome, [cause.kind for cause in result.causes]) == ("REGRESSION", ["defaults"])
