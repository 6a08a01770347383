"""Part of `elementwise_fusion`: one kernel for a plain router's softmax, top-k and renormalisation."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from moestack import reference
from moestack.architecture import Routing
from moestack.layers.context import Context

_TRIED_ROWS = 32


def apply(model: Any, context: Context, dtype: torch.dtype) -> None:
    """Only after a `setup` has run, so that a router which it changed is left as it is."""
    if model.architecture.routing in (Routing(normalised=True), Routing(normalised=False)):
        for module in model.modules():
            if type(module).__name__.endswith("Router") and _is_plain(module, dtype):
                module.forward = partial(_routed, module, context.ops)


def _is_plain(router: Any, dtype: torch.dtype) -> bool:
    """Whether it is transformers' own, and computes what the kernel does."""
    forward = type(router).forward
    own = forward.__globals__["__name__"].startswith("transformers.") and "forward" not in vars(router)
    if not own or list(router.state_dict()) != ["weight"] or len(inspect.signature(forward).parameters) != 2:
        return False
    if not hasattr(router, "top_k") or (weight := router.weight).dtype != dtype:
        return False
    # Logits of about 1, so that no share is too small to show a difference.
    waves = torch.arange(_TRIED_ROWS * weight.shape[1], device=weight.device).float().square().sin()
    hidden = (waves.view(_TRIED_ROWS, -1) / weight.float().norm(dim=1).mean()).to(dtype)
    given, expected = router.forward(hidden), _routed(router, reference, hidden)
    alike = [each.dtype for each in given] == [each.dtype for each in expected]
    return alike and all(map(torch.equal, given, expected))


def _routed(router: Any, ops: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits = functional.linear(hidden_states.flatten(0, -2), router.weight)
    return logits, *ops.route(logits, router.top_k, normalised=getattr(router, "norm_topk_prob", True))
