"""What programs and stored files rely on. `surface.json` and `samples/` may grow; nothing in them may change."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import moeval
from moestack.config import StackConfig
from moeval import Stack, Task, gate
from moeval.case import Case
from moeval.cli.app import app
from moeval.engines.faults import CATALOG
from moeval.engines.server.config import ServerConfig
from moeval.engines.specs import TransformersConfig
from moeval.errors import BadInput, EngineError, Unavailable, Unreachable
from moeval.models import Model
from moeval.references.evidence import Evidence
from moeval.references.rows import Origin
from moeval.report.nights import require_nights
from moeval.report.records import Manifest, Record
from moeval.runs import Run
from moeval.schema import parse, parse_json
from moeval.settings import flatten
from moeval.verdict.results import EXIT_STATUS, Result
from moeval.yamlfile import read_yaml

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())
SAMPLES = Path(__file__).with_name("samples")
STORED = {
    "run.json": Run,
    "format2/run.json": Run,
    "result.json": Result,
    "references/evidence/*/*[0-9a-f].json": Evidence,
    "format2/references/evidence/*/*[0-9a-f].json": Evidence,
    "results/*/*/session.json": Manifest,
    "results/*/*/cases/*.json": Record,
}


def test_public_names_commands_flags_and_settings_are_all_still_there(pytestconfig):
    commands = typer.main.get_command(app).commands
    settings = {
        "Task": Task.model_fields,
        "Stack": flatten(StackConfig().model_dump()),
        "Transformers": TransformersConfig.model_fields,
        "Server": ServerConfig.model_fields,
    }
    assert sorted(moeval.__all__) == sorted(SURFACE["names"])
    assert all(getattr(moeval, name).__name__ == name for name in SURFACE["names"])
    for command, flags in SURFACE["commands"].items():
        assert set(flags) <= {flag for parameter in commands[command].params for flag in parameter.opts}
    for owner, keys in SURFACE["settings"].items():
        assert set(keys) <= set(settings[owner])
    assert set(SURFACE["faults"]) <= set(CATALOG)
    assert [flag for flag in SURFACE["pytest options"] if pytestconfig.getoption(flag, "gone") == "gone"] == []


def test_exit_statuses():
    assert EXIT_STATUS == {"PASS": 0, "REGRESSION": 1, "MEASURED": 2, "NOT COMPARABLE": 2, "ERROR": 3}
    assert [error.exit_status for error in (BadInput, Unreachable, EngineError, Unavailable)] == [2, 2, 3, 3]


def is_within(stored, read):
    if isinstance(stored, dict):
        return all(key in read and is_within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(is_within, stored, read))
    return stored == read


@pytest.mark.parametrize("pattern", STORED)
def test_a_stored_sample_opens_whole_and_a_newer_format_is_refused(pattern):
    [path], schema = SAMPLES.glob(pattern), STORED[pattern]
    stored = json.loads(path.read_text())
    assert is_within(stored, parse_json(schema, path.read_text(), str(path)).model_dump(mode="json"))
    with pytest.raises(BadInput, match=r"format 99 is newer .* upgrade moeval"):
        parse_json(schema, json.dumps(stored | {"format": 99}), str(path))


def test_the_sample_reference_still_gates_and_a_newer_row_is_refused():
    case = Case(Model(name="canary"), Stack(), (Task("canary_math"),), references=SAMPLES / "references")
    judged = gate.check(case).tasks["canary_math"]
    assert (judged.outcome, judged.items, len(judged.drift)) == ("PASS", 4, 2)
    [row] = read_yaml(SAMPLES / "references/canary_math.yaml")["canary"]
    with pytest.raises(BadInput, match="format 99 is newer"):
        parse(Origin, dict(row["moeval"], format=99))


def test_the_sample_night_opens():
    [night] = require_nights(SAMPLES / "results")
    assert [record.status for record in night.records()] == ["PASS"]


def test_help_and_collection_import_neither_torch_nor_lm_eval(pytestconfig):
    program = (
        "import sys, pytest, moeval.cli.app;"
        "status = pytest.main(['--collect-only', '-q', '-p', 'no:cacheprovider', 'tests/accuracy']);"
        "sys.exit(status or sorted({'torch', 'lm_eval', 'transformers'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
