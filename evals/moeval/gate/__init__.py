"""Plans a case, drives its engine, and has the run judged."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moeval.gate.checking import check, run
    from moeval.gate.planning import key_of, load, plan

__all__ = ["check", "key_of", "load", "plan", "run"]


def __getattr__(name: str) -> Any:
    # Late, since a case is described without torch or lm-eval, which running one needs.
    if name not in __all__:
        raise AttributeError(f"module 'moeval.gate' has no attribute {name!r}")
    return getattr(importlib.import_module("moeval.gate.checking"), name)
