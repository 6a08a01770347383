"""The pytest plugin. It loads in every repository, so it imports the rest only once there is a case."""

import pytest

from moeval.suite import options
from moeval.suite.base import RUNNER, is_case


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    for marker in options.MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_itemcollected(item: pytest.Item) -> None:
    if is_case(item) and not item.config.pluginmanager.has_plugin(RUNNER):
        from moeval.suite.runner import Runner

        item.config.pluginmanager.register(Runner(item.config), RUNNER)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Workers beyond those that can hold a lease would only wait."""
    if config.option.moeval_cases_per_gpu is None:
        return None
    from moeval.suite import gpus

    return len(gpus.visible()) * config.option.moeval_cases_per_gpu or None
