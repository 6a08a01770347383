"""Keeps the module paths of the first release importable. Nothing here is for new code."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and those that hold its names now.
HOMES = {
    "case": ["gate.case"],
    "engines.faults": ["engines.stack.faults"],
    "engines.specs": ["engines.built_in", "engines.transformers.config"],
    "errors": ["util.errors"],
    "models": ["engines.checkpoint"],
    "precision": ["formats.precision"],
    "references": [],
    "references.evidence": ["formats.evidence"],
    "references.rows": ["formats.row"],
    "references.store": ["store.references"],
    "report.nights": ["store.results"],
    "report.records": ["formats.session"],
    "report.text": ["report.terminal"],
    "runs": ["formats.run"],
    "schema": ["util.schema"],
    "settings": ["util.settings"],
    "tasks.spec": ["formats.task"],
    "verdict.results": ["formats.result"],
    "yamlfile": ["util.yamlfile"],
}
_RENAMED = {"Key": "RowKey", "Protocol": "TaskProtocol", "Status": "Outcome"}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = name.startswith("moeval.") and name.removeprefix("moeval.") in HOMES
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in HOMES[module.__name__.removeprefix("moeval.")]:
            names: dict[str, Any] = vars(importlib.import_module(f"moeval.{home}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
            vars(module).update({old: names[new] for old, new in _RENAMED.items() if new in names})


def install() -> None:
    sys.meta_path.insert(0, _Finder())
