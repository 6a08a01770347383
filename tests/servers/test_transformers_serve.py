"""`transformers serve`, a real server that takes no token ids and returns no log-probabilities."""

import sys
from importlib.util import find_spec

import pytest

from moeval import Server, Task, canary, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.util.errors import EngineError

pytestmark = pytest.mark.skipif(not find_spec("uvicorn"), reason="needs transformers[serving]")


def test_it_is_an_error_and_never_a_score(tmp_path):
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", canary.CHECKPOINT]
    engine = Server(
        command=[*command, "--host", "127.0.0.1", "--port", "{port}"],
        model=str(canary.CHECKPOINT),
        log=tmp_path / "log",
    )
    with pytest.raises(EngineError, match=r"does not complete a prompt of token ids.*400"):
        gate.run(Case(Model(name=canary.NAME), engine, (Task("canary_choice", samples=4),)))
