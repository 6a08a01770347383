"""The base class of a kernel's tests: the sweeps of `moeval kernel`, one test each."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import pytest

from moeval.diagnose.kernel.checking import KernelCheck
from moeval.diagnose.kernel.sweeps import SWEEPS
from moeval.formats.result import Outcome
from moeval.report.kernel import render
from moeval.util.errors import MoevalError, Unavailable, Unreachable
from moeval.util.importing import make_importable


class KernelSuite:
    kernel: str  # `pkg.mod:fn`, or the name of a backend
    like: str | None = None
    settings: Mapping[str, Any] = {}

    @pytest.mark.parametrize("sweep", SWEEPS)
    def test_kernel(self, moeval_kernel_check: KernelCheck, sweep: str) -> None:
        result = moeval_kernel_check.sweep([sweep], timed=False)
        if result.outcome is Outcome.MEASURED:
            pytest.skip(str(result.sweeps[0].not_checked))
        if result.outcome is not Outcome.PASS:
            pytest.fail(render(result), pytrace=False)

    @pytest.fixture(scope="class")
    @classmethod
    def moeval_kernel_check(cls, pytestconfig: pytest.Config) -> Iterator[KernelCheck]:
        if not isinstance(getattr(cls, "kernel", None), str):
            pytest.fail(f'{cls.__name__} must name its kernel, as in kernel = "pkg.mod:fn"', pytrace=False)
        make_importable([cls.kernel], pytestconfig.rootpath)
        with ExitStack() as stack:
            try:
                check = stack.enter_context(KernelCheck(cls.kernel, cls.like, cls.settings))
            except (Unavailable, Unreachable) as error:
                pytest.skip(str(error))
            except MoevalError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            yield check
