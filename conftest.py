"""Set-up for this repository's own tests."""

import os

import pytest

from moeval.suite import gpus
from moeval.suite.base import is_case

pytest_plugins = ["pytester"]

GPUS = gpus.visible()
if not GPUS:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when a kernel is defined


def pytest_collection_modifyitems(items):
    """The plugin acts on the `gpu` marker only inside an AccuracySuite; the kernel tests use it too."""
    for item in items:
        if not is_case(item) and (requested := gpus.request_of(item)) and (lacking := requested.lacking(GPUS)):
            item.add_marker(pytest.mark.skip(reason=lacking))
