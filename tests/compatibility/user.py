"""Runs moeval and pytest as a user does, but in this process, so that torch is imported once."""

import io
import json
import os
import runpy
import shlex
import sys
import textwrap
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest

RELEASE = Path(__file__).parent / "samples/0.1.0"
# These would take over this process's file descriptors, or collect its garbage for most of a second.
_NESTED = ["--capture=sys", "-p", "no:faulthandler", "-p", "no:unraisableexception"]
_VARIABLES = ("MOEVAL_", "TRTLLM_", "PYTEST_")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_as_main(module):
    """As `python -m` does. `runpy.run_module` cannot load a plugin's package through pytest's import hook."""
    runpy.run_path(find_spec(module).origin, run_name="__main__")


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out.startswith("{"), self
        return json.loads(self.out)


class Project:
    """A user's folder. Commands run in it, with `variables` added to a clean environment."""

    def __init__(self, path):
        self.path = path
        self.write("pytest.ini", "[pytest]\naddopts = --strict-markers\n")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def copy(self, sample, name):
        """A file or a folder of the release's samples."""
        source = RELEASE / sample
        for file in filter(Path.is_file, [source, *source.rglob("*")]):
            target = self.path / name / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())

    def moeval(self, arguments, **variables):
        def main():
            with mock.patch.object(sys, "argv", ["moeval", *shlex.split(arguments)]), pytest.raises(SystemExit) as end:
                run_as_main("moeval.__main__")
            return end.value.code or 0

        return self._run(main, variables)

    def pytest(self, arguments="", *, in_process=True, **variables):
        # Not pytester, which forgets every module that a session imported: torch cannot be imported twice.
        words = [*shlex.split(arguments), "--junitxml=junit.xml", *_NESTED]
        return self._run(lambda: pytest.main(words + ["--moeval-in-process"] * in_process), variables)

    def junit(self):
        """Each test of the last pytest run by name, with its properties, and how it ended under `ended`."""
        tests = {}
        for case in ElementTree.parse(self.path / "junit.xml").iter("testcase"):
            ended = next((part.tag for part in case if part.tag in ("failure", "error", "skipped")), "passed")
            tests[case.get("name")] = {p.get("name"): p.get("value") for p in case.iter("property")} | {"ended": ended}
        return tests

    def statuses(self):
        return {name: test["moeval.status"] for name, test in self.junit().items()}

    def _run(self, main, variables):
        out, err = io.StringIO(), io.StringIO()
        with self._entered(variables), redirect_stdout(out), redirect_stderr(err):
            status = main()
        return Done(int(status), out.getvalue(), err.getvalue())

    @contextmanager
    def _entered(self, variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_VARIABLES)}
        with (
            chdir(self.path),
            mock.patch.dict(os.environ, inherited | variables, clear=True),
            mock.patch.object(sys, "path", [str(self.path), *sys.path]),
            mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        ):
            before = set(sys.modules)
            try:
                yield
            finally:  # the next project may have modules of the same names
                for name in set(sys.modules) - before:
                    if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(self.path)):
                        del sys.modules[name]
