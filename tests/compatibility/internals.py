"""Every internal name that these tests need. When a module moves, this file alone changes."""

from moestack.config import StackConfig as StackSettings
from moeval.canary import CHECKPOINT as CANARY_FOLDER
from moeval.cli.app import app
from moeval.compare.pairing import Comparison
from moeval.engines.faults import CATALOG as FAULTS
from moeval.engines.server.config import ServerConfig as ServerSettings
from moeval.engines.specs import TransformersConfig as TransformersSettings
from moeval.errors import BadInput, EngineError, Unavailable, Unreachable
from moeval.explain.search import Explanation
from moeval.references.evidence import Evidence
from moeval.references.rows import Row
from moeval.report.records import Manifest as SessionFile
from moeval.report.records import Record as CaseFile
from moeval.runs import Run
from moeval.schema import parse
from moeval.settings import flatten
from moeval.verdict.results import EXIT_STATUS, Result

__all__ = [
    "CANARY_FOLDER",
    "EXIT_STATUS",
    "FAULTS",
    "BadInput",
    "CaseFile",
    "Comparison",
    "EngineError",
    "Evidence",
    "Explanation",
    "Result",
    "Row",
    "Run",
    "ServerSettings",
    "SessionFile",
    "StackSettings",
    "TransformersSettings",
    "Unavailable",
    "Unreachable",
    "app",
    "flatten",
    "parse",
]
