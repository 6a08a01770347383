from unittest import mock

import pytest
import torch

import tiny_models as tiny
from moestack import reference
from moestack.runtime.model_runner import ModelRunner


def is_fused(kind, change=lambda router: None):
    """Either way, the router must give what its own class computes."""

    def router_of(runner):
        return next(each for each in runner.model.modules() if type(each).__name__.endswith("Router"))

    config = tiny.runner_config(tiny.saved(kind)[0], hooks=(lambda runner: change(router_of(runner)),), device="cpu")
    router = router_of(ModelRunner(config, torch.device("cpu")))
    hidden = torch.randn(70, router.weight.shape[1]).to(router.weight)
    with torch.inference_mode(), mock.patch.object(reference, "route", wraps=reference.route) as route:
        torch.testing.assert_close(router(hidden), type(router).forward(router, hidden), rtol=0, atol=0)
    return route.called


@pytest.mark.parametrize(
    ("kind", "fused"), [("qwen3_moe", True), ("olmoe", True), ("gpt_oss", False), ("deepseek_v3", False)]
)
def test_only_a_plain_softmax_router_is_fused(kind, fused):
    assert is_fused(kind) == fused


def test_a_fused_router_keeps_the_settings_that_were_changed():
    assert is_fused("qwen3_moe", lambda router: vars(router).update(top_k=1, norm_topk_prob=False))


def test_a_router_whose_code_was_changed_is_not_fused_even_if_few_tokens_do_not_show_it(monkeypatch):
    def change(router):
        own = type(router).forward
        monkeypatch.setattr(type(router), "forward", lambda self, rows: own(self, rows * (1 + (len(rows) > 64))))

    assert not is_fused("qwen3_moe", change)
