"""The references folder: `<task>.yaml`, and `evidence/<task>/` beside it."""

import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from moeval.errors import BadInput, EngineError
from moeval.files import read_yaml, write_atomically, yaml_codec
from moeval.references.evidence import Evidence, Reference
from moeval.references.rows import Key, Row
from moeval.schema import parse


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def file(self, task: str) -> Path:
        return self.folder / f"{task}.yaml"

    def find(self, key: Key, *, with_evidence: bool = True) -> Reference | None:
        rows, locations = self._rows(key, self._read(key.task))
        index = key.find(rows)
        if index is None:
            return None
        row, location = rows[index], locations[index]
        if not (with_evidence and row.moeval and row.moeval.evidence):
            return Reference(row, location)
        path = self._inside(row.moeval.evidence, location)
        return Reference(row, location, _read_evidence(path, row.moeval.sha256, location), _read_answers(path))

    def record(self, key: Key, fields: dict[str, Any], evidence: Evidence, answers: Mapping[str, str]) -> Path:
        """Add or replace the row for `key`, keeping comments, other rows and this row's own overrides."""
        content = evidence.model_dump_json().encode()
        sha256 = hashlib.sha256(content).hexdigest()
        # Named after its content, so that the old row keeps its evidence until the new row is in place.
        slug = re.sub(r"[^\w-]+", "-", key.model).strip("-")[-80:]
        relative = f"evidence/{key.task}/{slug}-{key.precision.dtype}-{sha256[:8]}.json"
        write_atomically(self.folder / relative, content)
        if answers:
            packed = gzip.compress(json.dumps({"format": 1, "answers": answers}).encode(), mtime=0)
            write_atomically(_answers_file(self.folder / relative), packed)
        origin = {**fields["moeval"], "evidence": relative, "sha256": sha256}
        with FileLock(self.folder / f".{key.task}.lock"):
            document = self._read(key.task)
            rows, locations = self._rows(key, document)
            index = key.find(rows)
            if index is None:
                document[key.model] = document.get(key.model) or []
                document[key.model].append({**fields, "moeval": origin})
            else:
                stored = document[key.model][index]
                kept = {name: value for name, value in (stored.get("moeval") or {}).items() if name == "drift_multiple"}
                stored.update({**fields, "moeval": origin | kept})
            text = io.BytesIO()
            yaml_codec().dump(document, text)
            write_atomically(self.file(key.task), text.getvalue())
            old = rows[index].moeval if index is not None else None
            if index is not None and old and old.evidence and old.evidence.encode() not in text.getvalue():
                path = self._inside(old.evidence, locations[index])
                path.unlink(missing_ok=True)
                _answers_file(path).unlink(missing_ok=True)
        return self.file(key.task)

    def _read(self, task: str) -> Any:
        path = self.file(task)
        document = read_yaml(path) if path.exists() else None
        if document is not None and not isinstance(document, Mapping):
            raise BadInput(f"{path}: expected model names, each with a list of rows")
        return {} if document is None else document

    def _rows(self, key: Key, document: Any) -> tuple[list[Row], list[str]]:
        path = self.file(key.task)
        # Checked for every model, so that a mis-indented row cannot pass for a missing one.
        for model, entries in document.items():
            if entries is not None and not isinstance(entries, list):
                line = document.lc.key(model)[0] + 1
                raise BadInput(f"{path}:{line}: expected a list of rows under {model!r}, each starting with '- '")
        entries = document.get(key.model) or []
        locations = [f"{path}:{entries.lc.item(index)[0] + 1}" for index in range(len(entries))]
        return [parse(Row, entry, where) for entry, where in zip(entries, locations, strict=True)], locations

    def _inside(self, relative: str, location: str) -> Path:
        path = self.folder / relative
        if not path.resolve().is_relative_to((self.folder / "evidence").resolve()):
            raise BadInput(f"{location}: evidence path {relative!r} leads outside {self.folder / 'evidence'}")
        return path


def _read_evidence(path: Path, sha256: str | None, location: str) -> Evidence:
    if not path.is_file():
        raise EngineError(f"{location}: its evidence file {path} is lost; restore it or refresh the row")
    content = path.read_bytes().strip()  # an editor or a commit hook may add a final newline
    if hashlib.sha256(content).hexdigest() != sha256:
        raise BadInput(f"{location}: its evidence file {path} is truncated, corrupt or edited; restore it")
    return parse(Evidence, json.loads(content), str(path))


def _answers_file(evidence: Path) -> Path:
    return evidence.with_suffix(".answers.json.gz")


def _read_answers(evidence: Path) -> dict[str, str]:
    path = _answers_file(evidence)
    try:
        return json.loads(gzip.decompress(path.read_bytes()))["answers"] if path.exists() else {}
    except (OSError, EOFError, ValueError, KeyError, zlib.error):
        raise BadInput(f"{path} is truncated or corrupt; restore it, or delete it: it is optional") from None
