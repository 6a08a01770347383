"""lm-eval compiles a template again at every use, which is most of its cost in building prompts and in scoring."""

import functools
from contextlib import AbstractContextManager
from unittest import mock

import lm_eval.utils

_compile = functools.lru_cache(1024)(lm_eval.utils.env.from_string)


def compiled_once() -> AbstractContextManager[object]:
    return mock.patch.object(lm_eval.utils.env, "from_string", _compile)
