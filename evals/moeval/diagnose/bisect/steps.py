"""Builds one commit and checks it, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from moeval.diagnose.bisect import imports
from moeval.diagnose.bisect.arguments import Arguments
from moeval.diagnose.bisect.repository import Worktree
from moeval.formats.result import Result
from moeval.util.errors import BadInput
from moeval.util.importing import packages_named
from moeval.util.schema import parse_json

# moeval may itself be what is bisected, so this asks no more of it than its command line.
_LAUNCH = """
import os, runpy, sys
listing, folders = sys.argv.pop(1), sys.argv.pop(1)
sys.path += filter(None, folders.split(os.pathsep))
try:
    runpy.run_module("moeval", run_name="__main__")
finally:
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    with open(listing, "wb") as file:
        file.write(b"\\0".join(os.fsencode(name) for name in files if isinstance(name, str)))
"""
_RESULT_STARTS = '{"format":'


class Step(NamedTuple):
    result: Result | None
    problem: str = ""  # why there is no result
    status: int | None = None


class Steps:
    def __init__(
        self, worktree: Worktree, scratch: Path, build: str | None, minutes: float, spelt: dict[str, str]
    ) -> None:
        """`spelt` gives the user's own name for each temporary path that a message may hold."""
        self._spelt = spelt
        self.worktree, self._scratch, self._build, self._minutes = worktree, scratch, build, minutes
        self._environment = imports.environment_for(worktree)

    @contextmanager
    def built(self, commit: str) -> Iterator[str | None]:
        """Gives the reason if the build failed. What it leaves running, such as a server, lasts until the end."""
        try:
            self.worktree.check_out(commit)
        except BadInput as error:
            yield str(error)
            return
        with ExitStack() as stack:
            status = self._build and stack.enter_context(self._started(["sh", "-c", self._build], "build")).wait()
            yield f"the build {self._ending(status, 'build')}" if status else None

    def check(self, arguments: Arguments) -> Step:
        worktree, listing = self.worktree, self._scratch / "imported"
        listing.write_bytes(b"")
        names_code = packages_named([arguments.options.get("--engine"), *arguments.settings().values()])
        folders = os.pathsep.join(map(str, (worktree.folder, worktree.repository.folder))) if names_code else ""
        words = [sys.executable, "-P", "-c", _LAUNCH, str(listing), folders, "check", *arguments.at(worktree).words()]
        with self._started(words, "check") as process:
            try:
                status = process.wait(60 * self._minutes)
            except subprocess.TimeoutExpired:
                return Step(None, f"the check timed out after {self._minutes:g} min")
        if file := imports.taken_from_checkout(worktree.repository, os.fsdecode(listing.read_bytes()).split("\0")):
            return Step(None, f"the check imported {file} from your checkout, and not from this commit")
        _, start, rest = self._read("check.out").rpartition(_RESULT_STARTS)  # the engine may print too
        if not start:
            return Step(None, f"the check {self._ending(status, 'check')}", status)
        try:
            return Step(parse_json(Result, start + rest.partition("\n")[0], "the check's result"), status=status)
        except BadInput as error:
            return Step(None, str(error))

    @contextmanager
    def _started(self, words: list[str], name: str) -> Iterator[subprocess.Popen[bytes]]:
        with (self._scratch / f"{name}.out").open("wb") as out, (self._scratch / f"{name}.err").open("wb") as err:
            process = subprocess.Popen(
                words,
                cwd=self.worktree.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _ending(self, status: int, name: str) -> str:
        how = f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
        said = (self._read(f"{name}.err").strip() or self._read(f"{name}.out").strip()).splitlines()
        return f"{how}: {said[-1].removeprefix('moeval: '):.300}" if said else how

    def _read(self, name: str) -> str:
        text = (self._scratch / name).read_text("utf-8", "replace")
        for ours, theirs in self._spelt.items():
            text = text.replace(ours, json.dumps(theirs, ensure_ascii=False)[1:-1])
        return text
