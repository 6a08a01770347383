"""Accuracy gates for fused Mixture-of-Experts inference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moeval.engines.protocol import Engine, Generate, Reply, Score
    from moeval.engines.specs import LmEval, Server, Stack, Transformers
    from moeval.runs import EngineReport
    from moeval.suite.base import AccuracySuite
    from moeval.tasks.spec import GSM8K, MMLU, Task

__all__ = [
    "GSM8K",
    "MMLU",
    "AccuracySuite",
    "Engine",
    "EngineReport",
    "Generate",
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
    "EngineReport": "moeval.runs",
    "GSM8K": "moeval.tasks.spec",
    "Generate": "moeval.engines.protocol",
    "LmEval": "moeval.engines.specs",
    "MMLU": "moeval.tasks.spec",
    "Reply": "moeval.engines.protocol",
    "Score": "moeval.engines.protocol",
    "Server": "moeval.engines.specs",
    "Stack": "moeval.engines.specs",
    "Task": "moeval.tasks.spec",
    "Transformers": "moeval.engines.specs",
}


def __getattr__(name: str) -> Any:
    # Lazy, because every pytest run on the machine imports this package for its plugin.
    if name not in _HOMES:
        raise AttributeError(f"module 'moeval' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
