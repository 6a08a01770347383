"""Runs a call in a child process of the fork server, and says how it ended."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from moeval.suite.forkserver import Ending, Job
from moeval.util.errors import BadInput, EngineError, MoevalError, first_line

_START = "import sys; from moeval.suite.forkserver import serve; serve(int(sys.argv[1]))"
_GRACE_SECONDS = 2


class Isolation:
    def __init__(self, preload: Sequence[str], defaults: Mapping[str, str]) -> None:
        """`defaults` are environment variables for the server, where the caller has not set them."""
        self._preload, self._defaults = preload, defaults
        self._server: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._environment: dict[str, str] = {}

    def run(self, call: Callable[[], Any], seconds: float, environment: Mapping[str, str]) -> Ending:
        try:
            job = Job(pickle.dumps(call), str(Path.cwd()), sys.path, dict(environment), seconds)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise BadInput(f"the engine cannot be sent to a child process: {first_line(error)}") from None
        try:
            connection = self._connect()
            connection.send(job)
            return connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise EngineError("crashed: the fork server died under the case") from None
        except BaseException:  # Ctrl-C
            self.close()
            raise

    def close(self) -> None:
        if self._server is None:
            return
        (process, connection), self._server = self._server, None
        connection.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):  # it is still importing, or it was killed and left its children
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _connect(self) -> Connection:
        environment = {**self._defaults, **os.environ}
        environment.pop("PYTEST_CURRENT_TEST", None)
        # Libraries read variables as they are imported, so a test that sets one needs a new server.
        if self._server is None or environment != self._environment:
            self.close()
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _START, str(theirs.fileno())],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # a signal to pytest's group must leave it alive to clean up
                )
            self._server, self._environment = (process, ours), environment
            ours.send((sys.path, self._preload))
        return self._server[1]


def value_of(ending: Ending, limit_minutes: float) -> Any:
    """What the call returned. If it did not, raises what happened to it."""
    if ending.exit_code is None:
        raise EngineError(f"timed out after {limit_minutes:g} min")
    if ending.exit_code == -signal.SIGKILL:
        raise EngineError("crashed: killed by SIGKILL, as when the machine runs out of memory")
    if ending.exit_code < 0:
        raise EngineError(f"crashed: killed by signal {-ending.exit_code} ({signal.strsignal(-ending.exit_code)})")
    if ending.exit_code or not ending.reply:
        raise EngineError(f"crashed: exited with status {ending.exit_code} and no result")
    value = pickle.loads(ending.reply)
    if isinstance(value, MoevalError):
        raise value
    return value
