from unittest import mock

import pytest
import torch

import tiny_models as tiny
from moestack.runtime.model_runner import ModelRunner


def router_and_ops(kind):
    runner = ModelRunner(tiny.runner_config(tiny.saved(kind)[0], device="cpu"), torch.device("cpu"))
    router = next(each for each in runner.model.modules() if type(each).__name__.endswith("Router"))
    runner.context.ops = mock.Mock(wraps=runner.context.ops)
    return router, runner.context.ops


@pytest.mark.parametrize(
    ("kind", "fused"), [("qwen3_moe", True), ("olmoe", True), ("gpt_oss", False), ("deepseek_v3", False)]
)
def test_only_a_plain_softmax_router_is_fused_and_its_results_stay_the_same(kind, fused):
    router, ops = router_and_ops(kind)
    hidden = torch.randn(5, router.weight.shape[1]).to(router.weight)
    with torch.inference_mode():
        torch.testing.assert_close(router(hidden), type(router).forward(router, hidden), rtol=0, atol=0)
    assert ops.route.called == fused


def test_what_a_setup_changes_in_a_fused_router_takes_effect(monkeypatch):
    router, _ = router_and_ops("qwen3_moe")
    hidden, router.top_k = torch.randn(5, router.weight.shape[1]).to(router.weight), 1
    with torch.inference_mode():
        assert router(hidden)[2].shape == (5, 1)
    monkeypatch.setattr(type(router), "forward", lambda *_: "the setup's")
    assert router(hidden) == "the setup's"
