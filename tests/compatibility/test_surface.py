"""What programs and stored files rely on. `surface.json` and `samples/` may grow; nothing in them may change."""

import json
import subprocess
import sys
from pathlib import Path

import typer.main

import moeval
from compatibility import internals
from compatibility.internals import BadInput, EngineError, Unavailable, Unreachable
from moeval import Task

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_public_names_commands_flags_and_settings_are_all_still_there(pytestconfig):
    commands = typer.main.get_command(internals.app).commands
    settings = {
        "Task": Task.model_fields,
        "Stack": internals.flatten(internals.StackSettings().model_dump()),
        "Transformers": internals.TransformersSettings.model_fields,
        "Server": internals.ServerSettings.model_fields,
    }
    assert sorted(moeval.__all__) == sorted(SURFACE["names"])
    assert all(getattr(moeval, name).__name__ == name for name in SURFACE["names"])
    for command, flags in SURFACE["commands"].items():
        assert set(flags) <= {flag for parameter in commands[command].params for flag in parameter.opts}
    for owner, keys in SURFACE["settings"].items():
        assert set(keys) <= set(settings[owner])
    assert set(SURFACE["faults"]) <= set(internals.FAULTS)
    assert [flag for flag in SURFACE["pytest options"] if pytestconfig.getoption(flag, "gone") == "gone"] == []


def test_exit_statuses():
    assert internals.EXIT_STATUS == {"PASS": 0, "REGRESSION": 1, "MEASURED": 2, "NOT COMPARABLE": 2, "ERROR": 3}
    assert [error.exit_status for error in (BadInput, Unreachable, EngineError, Unavailable)] == [2, 2, 3, 3]


def test_help_and_collection_import_neither_torch_nor_lm_eval(pytestconfig):
    program = (
        "import sys, pytest, moeval.__main__;"
        "status = pytest.main(['--collect-only', '-q', '-p', 'no:cacheprovider', 'tests/accuracy']);"
        "sys.exit(status or sorted({'torch', 'lm_eval', 'transformers'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
