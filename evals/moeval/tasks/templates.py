"""lm-eval compiles a template again at every use, which is most of its cost in building prompts and in scoring."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lm_eval.utils

_compile = lm_eval.utils.env.from_string
_remembered = functools.lru_cache(1024)(_compile)
_patching = threading.RLock()  # or one thread would take the patch away under another


def _from_string(source: str, *args: Any, **kwargs: Any) -> Any:
    return _compile(source, *args, **kwargs) if args or kwargs else _remembered(source)


@contextmanager
def compiled_once() -> Iterator[None]:
    with _patching:
        lm_eval.utils.env.from_string = _from_string
        try:
            yield
        finally:
            vars(lm_eval.utils.env).pop("from_string", None)
