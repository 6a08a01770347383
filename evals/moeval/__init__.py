"""Accuracy gates for fused Mixture-of-Experts inference."""

import importlib
from typing import TYPE_CHECKING, Any

from moeval import moved

if TYPE_CHECKING:
    from moeval.engines.lm_eval.spec import LmEval
    from moeval.engines.protocol import Engine
    from moeval.engines.server.spec import Server
    from moeval.engines.stack.spec import Stack
    from moeval.engines.transformers.spec import Transformers
    from moeval.formats.requests import Generate, Reply, Score
    from moeval.formats.run import EngineReport
    from moeval.formats.task import GSM8K, MMLU, Task
    from moeval.suite.base import AccuracySuite
    from moeval.suite.kernels import KernelSuite

__all__ = [
    "GSM8K",
    "MMLU",
    "AccuracySuite",
    "Engine",
    "EngineReport",
    "Generate",
    "KernelSuite",
    "LmEval",
    "Reply",
    "Score",
    "Server",
    "Stack",
    "Task",
    "Transformers",
]

_HOMES = {
    "AccuracySuite": "moeval.suite.base",
    "Engine": "moeval.engines.protocol",
    "EngineReport": "moeval.formats.run",
    "GSM8K": "moeval.formats.task",
    "Generate": "moeval.formats.requests",
    "KernelSuite": "moeval.suite.kernels",
    "LmEval": "moeval.engines.lm_eval.spec",
    "MMLU": "moeval.formats.task",
    "Reply": "moeval.formats.requests",
    "Score": "moeval.formats.requests",
    "Server": "moeval.engines.server.spec",
    "Stack": "moeval.engines.stack.spec",
    "Task": "moeval.formats.task",
    "Transformers": "moeval.engines.transformers.spec",
}

moved.install()


def __getattr__(name: str) -> Any:
    # Lazy, because every pytest run on the machine imports this package for its plugin.
    if name not in _HOMES:
        raise AttributeError(f"module 'moeval' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
