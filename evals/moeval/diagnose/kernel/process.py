"""Keeps the kernel in a child process, so that a crash or a hang is one more finding."""

import importlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from moeval.formats.kernel import Call, Target
from moeval.formats.symptom import Symptom, Trial
from moeval.util.errors import EngineError, MoevalError, first_line

_SERVICE = "moeval.engines.stack.kernel.service"
_START_SECONDS = 600.0  # for imports, which may build an extension
_FIRST_CALL = 4  # times the limit, since it may compile
_LARGE_ON_CPU_SECONDS = 8.0
_SLOWEST_CPU = 2e8  # multiplications a second


class Lost(Exception):
    """The child died or did not answer."""

    def __init__(self, symptom: Symptom) -> None:
        super().__init__(symptom.what)
        self.symptom = symptom


class KernelProcess:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._connection: Connection | None = None
        self._process: Any = None
        self._loaded: Target | None = None
        self.history: list[Call] = []  # of this child
        self.slowest = 0.0  # of the calls that returned, in seconds

    def ask(self, method: str, *arguments: Any, seconds: float = _START_SECONDS) -> Any:
        """Calls a method of the child's service."""
        connection = self._connection or self._start()
        try:
            connection.send((method, arguments))
            if not connection.poll(seconds):
                self.close()
                raise Lost(Symptom(kind="hung", what=f"the kernel hangs (no result in {seconds:.3g} s)"))
            answer = connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            status = self._process.exitcode or 0
            self.close()
            how = f"is killed by {signal.Signals(-status).name}" if status < 0 else f"exits with status {status}"
            raise Lost(Symptom(kind="crashed", what=f"the kernel's process {how}")) from None
        if isinstance(answer, MoevalError):
            raise answer
        return answer

    def load(self, target: Target) -> None:
        if self._loaded != target:
            self.ask("load", target)
            self._loaded = target

    def limit(self, target: Target) -> float:
        return self._timeout or (300.0 if target.device == "cuda" else 20.0 * (1 if self.slowest else _FIRST_CALL))

    def attempt(self, target: Target, method: str, subject: Any, seconds: float | None = None) -> Trial:
        self.load(target)
        started = time.monotonic()
        try:
            trial = self.ask(method, subject, seconds=seconds or self.limit(target))
        except Lost as lost:
            return Trial(lost.symptom)
        self.slowest = max(self.slowest, time.monotonic() - started)
        if trial.symptom and trial.symptom.kind == "raised" and target.device == "cuda":
            self.close()  # a CUDA error stays with its process
        return trial

    def run(self, target: Target, call: Call, seconds: float | None = None) -> Trial:
        hurried = call.large and target.device == "cpu" and not (seconds or self._timeout)
        if target.device == "cpu" and not (seconds or self._timeout):
            arithmetic = sum(call.loads) * call.shape.expert_elements / _SLOWEST_CPU
            seconds = _LARGE_ON_CPU_SECONDS if hurried else self.limit(target) + arithmetic
        trial = self.attempt(target, "run", call, seconds)
        self.history += [call] if self._connection else []
        if hurried and trial.symptom and trial.symptom.kind == "hung":
            return Trial(Symptom(kind="declined", what="a call is too slow on this CPU; --set timeout=600 waits"))
        return trial

    def close(self) -> None:
        """The next call gets a new child."""
        if self._connection:
            with suppress(psutil.NoSuchProcess):  # compilers, or workers of the kernel's own
                for process in psutil.Process(self._process.pid).children(True) if self._process.is_alive() else ():
                    process.kill()
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._connection, self._loaded, self.history = None, None, []

    def _start(self) -> Connection:
        # The server imports torch once and never starts CUDA, so a new child costs only a fork.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([_SERVICE, "moeval.cli.app"])
        ours, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=_serve, args=(theirs, dict(os.environ)))
            self._process.start()
        self._connection = ours
        return ours


def _serve(connection: Connection, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(2, 1)  # what the kernel prints must not mix with the result
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    service = importlib.import_module(_SERVICE).Service()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            connection.send(getattr(service, method)(*arguments))
        except MoevalError as error:
            connection.send(error)
        except Exception as error:
            traceback.print_exc()
            connection.send(EngineError(f"{type(error).__name__}: {first_line(error)}"))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
