"""A server that is started by its command never outlives its case."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from moeval import Generate, Server
from moeval.util.errors import BadInput, EngineError
from unit.engines.cases import answer, checkpoint

COMMAND = [sys.executable, "-m", "unit.engines.fake_server", "{port}"]
REQUEST = Generate((40, 41), 2)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    return tmp_path / "my logs" / "server.log"


def pids(log):
    return [int(word) for word in log.read_text().split()[1:3]]


def ended(pid):
    for _ in range(600):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
                continue
        return True
    return False


def test_it_is_started_logged_and_ended_with_its_workers(log, monkeypatch):
    monkeypatch.setenv("MOEVAL_API_KEY", "the-key")
    [reply] = answer(Server(command=COMMAND, log=log), REQUEST)
    assert reply.text
    assert all(map(ended, pids(log)))
    assert log.read_text().split()[-2:] == ["key", "$MOEVAL_API_KEY"]


def test_a_death_in_the_run_is_an_error_and_its_workers_end(log):
    def kill_then_ask():
        with Server(command=COMMAND, log=log, retries=0).open(checkpoint()) as session:
            os.kill(pids(log)[0], signal.SIGKILL)
            assert ended(pids(log)[0])
            session.answer([REQUEST], lambda count: None)

    with pytest.raises(
        EngineError, match=r"no reply.*last request.*status -9; its log is .*server\.log, and ends: pids"
    ):
        kill_then_ask()
    assert all(map(ended, pids(log)))


def test_it_ends_even_when_its_owner_is_killed(log):
    script = (
        "import os, pathlib, time; from moeval.engines.server.process import serve\n"
        f"with serve({COMMAND!r}, log := pathlib.Path({str(log)!r}), 600):\n"
        "    while not log.read_text(): time.sleep(0.01)\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert all(map(ended, pids(log)))


def test_a_crash_at_the_start_names_the_status_and_keeps_the_log(log):
    with pytest.raises(EngineError, match=r"never became ready; the server exited with status 7.*ends: out of memory$"):
        answer(Server(command="sh -c 'echo out of memory >&2; exit 7' {port}", log=log))
    assert log.read_text() == "out of memory\n"


def test_one_that_never_listens_is_given_up_on(log):
    with pytest.raises(EngineError, match="not ready after"):
        answer(Server(command="sh -c 'exec sleep 600' {port}", log=log, startup_timeout=0.1))
    assert not [child for child in psutil.Process().children() if child.name() == "sleep"]


def test_a_missing_program_is_bad_input(log):
    with pytest.raises(BadInput, match="cannot start 'no-such-server'"):
        answer(Server(command="no-such-server {port}", log=log))
