"""Every internal name that these tests need. When a module moves, this file alone changes."""

from moestack.config import StackConfig as StackSettings
from moeval.canary import CHECKPOINT as CANARY_FOLDER
from moeval.cli.app import app
from moeval.diagnose.explain.search import Explanation
from moeval.engines.server.config import ServerConfig as ServerSettings
from moeval.engines.stack.faults import CATALOG as FAULTS
from moeval.engines.transformers.config import TransformersConfig as TransformersSettings
from moeval.formats.comparison import Comparison
from moeval.formats.evidence import Evidence
from moeval.formats.result import EXIT_STATUS, Result
from moeval.formats.row import Row
from moeval.formats.run import Run
from moeval.formats.session import Manifest as SessionFile
from moeval.formats.session import Record as CaseFile
from moeval.util.errors import BadInput, EngineError, Unavailable, Unreachable
from moeval.util.schema import parse
from moeval.util.settings import flatten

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
