import sys

import pytest
from typer.testing import CliRunner

from moeval.cli.app import app


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A user's repository, for pytest to run in within this process. pytester would unload torch afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\naddopts = -p moeval.suite.plugin -p xdist.plugin --import-mode=importlib"
    )
    (tmp_path / "references").mkdir()
    yield tmp_path
    for name in ("test_suite", "test_other"):
        sys.modules.pop(name, None)


@pytest.fixture
def refresh(monkeypatch):
    for name, value in {"TOKENS": 2, "LEAST_PROBES": 8, "_POOL": 16, "_ROUNDS": 0}.items():  # few, short probes
        monkeypatch.setattr(f"moeval.refresh.probes.{name}", value)
    monkeypatch.setattr("moeval.refresh.checkpoint.sharing.found_or_recorded", lambda *_: None)  # it has its own tests
    return lambda *arguments: CliRunner().invoke(app, ["refresh", *arguments], catch_exceptions=False)
