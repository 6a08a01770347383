"""Programs that imported from the first release's modules."""

import pytest

import moeval

IMPORTS = """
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
from moeval.engines.protocol import Engine, Generate, Reply, Score
from moeval.engines.specs import LmEval, Server, Stack, Transformers
from moeval.references.rows import Key, Row
from moeval.references.store import Store
from moeval.report import text
from moeval.tasks.spec import Protocol
"""


def test_the_old_paths_give_the_same_objects_and_they_gate():
    old = {}
    exec(IMPORTS, old)
    assert (old["Stack"], old["Score"]) == (moeval.Stack, moeval.Score)
    task, references = moeval.Task("canary_math", samples=4), moeval.canary.REFERENCES
    case = old["Case"](old["Model"](name="canary"), old["Stack"](), (task,), references=references, checks=("paired",))
    assert old["text"].render(old["gate"].check(case)).startswith("MEASURED  canary, bfloat16")
    with pytest.raises(old["BadInput"]):
        moeval.Task("canary_math", samples=0)


def test_a_module_that_never_existed_is_still_an_import_error():
    with pytest.raises(ModuleNotFoundError):
        exec("import moeval.references.nothing")
