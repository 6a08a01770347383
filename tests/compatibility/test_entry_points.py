"""The ways in, and the variable that a server's key comes from."""

import importlib
import pkgutil
import re
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from compatibility.user import run_as_main


@pytest.fixture(scope="module")
def declared(pytestconfig):
    return tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]


def test_the_command_and_the_module_are_one_program(declared, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["moeval", "--help"])
    monkeypatch.setattr("warnings.formatwarning", None)  # so that it is put back: the command replaces it
    with pytest.raises(SystemExit, match=r"^0$"):
        pkgutil.resolve_name(declared["scripts"]["moeval"])()
    module = subprocess.run([sys.executable, "-m", "moeval", "--help"], capture_output=True, text=True, check=True)
    for printed in (capsys.readouterr().out, module.stdout):
        assert {"demo", "run", "check", "explain", "compare", "init", "report", "refresh"} <= set(printed.split())


def test_the_plugin_loads_by_its_entry_point_or_by_its_module(declared, project):
    assert hasattr(importlib.import_module(declared["entry-points"]["pytest11"]["moeval"]), "pytest_addoption")
    assert "--moeval-out" in project.pytest("--help").out
    assert project.pytest("-p no:moeval").status == pytest.ExitCode.USAGE_ERROR
    by_module = project.pytest("-p moeval.suite.plugin", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert by_module.status == pytest.ExitCode.NO_TESTS_COLLECTED


def test_the_canarys_training_script_keeps_its_options(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        run_as_main("moeval.canary.train")
    printed = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert [
        word for word in ("folder", "--steps", "--batch-size", "--seed", "--device") if word not in printed.lower()
    ] == []


def test_a_servers_key_comes_from_moeval_api_key(project):
    keys = set()

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.add(self.headers["Authorization"])
            self.send_error(401)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            done = project.moeval(
                f"run canary --task canary_choice --samples 1 --engine server --url {url}", MOEVAL_API_KEY="made-up"
            )
        finally:
            server.shutdown()
    assert (done.status, keys) == (3, {"Bearer made-up"})
