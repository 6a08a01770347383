"""The arguments of `moeval check`, made to mean the same in another folder."""

import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from moeval.diagnose.bisect.repository import Worktree
from moeval.gate.case import DEFAULT_REFERENCES, data_from_environment
from moeval.util import settings
from moeval.util.errors import BadInput

_PATH_OPTIONS, _PATH_SETTINGS = ("--path", "--tokenizer", "--data"), ("tokenizer", "include_path")


@dataclass(frozen=True)
class Arguments:
    model: str
    options: dict[str, Any]  # by flag: a value, a list of them, or True

    def words(self) -> list[str]:
        words = [self.model]
        for flag, given in self.options.items():
            values = given if isinstance(given, list | tuple) else [given]
            words += [flag if value is True else f"{flag}={value}" for value in values if value is not None]
        return words

    def changed(self, options: dict[str, Any]) -> Self:
        return replace(self, options=self.options | options)

    def settings(self) -> settings.Settings:
        config = self.options.get("--config")
        layers = settings.from_file(Path(config)) if config else {}, settings.from_assignments(self._assignments)
        return settings.flatten(settings.merge(*layers))

    def only(self, checks: list[str], task: str, tasks: Collection[str]) -> Self:
        others = tuple(f"{name}." for name in tasks if name != task)
        assignments = [text for text in self._assignments if not text.startswith(others)]
        one_task = {"--task": [task], "--set": assignments} if others and not self.options.get("--items") else {}
        return self.changed({"--checks": ",".join(checks), "--quick": None, **one_task})

    def pinned(self, references: Path) -> Self:
        """With a copy of the references at `references`, and the user's own model and data."""
        given = Path(self.options.get("--references") or DEFAULT_REFERENCES)
        try:
            if given.exists():
                shutil.copytree(given, references)
        except OSError as error:
            raise BadInput(f"cannot copy the references in {given}: {error.strerror or error}") from None
        implied = {"--path": self.model, "--data": data_from_environment()}
        paths = {flag: _absolute(self.options.get(flag) or implied.get(flag)) for flag in _PATH_OPTIONS}
        assigned = {k: _absolute(v) for k, v in self.settings().items() if k.rpartition(".")[2] in _PATH_SETTINGS}
        assignments = [f"{key}={json.dumps(path, ensure_ascii=False)}" for key, path in assigned.items() if path]
        pinned = {"--references": references, "--set": [*self._assignments, *assignments], "--json": True}
        return self.changed({flag: path for flag, path in paths.items() if path} | pinned)

    def at(self, worktree: Worktree) -> Self:
        """A file of settings that is committed is part of what is bisected."""
        if not (config := self.options.get("--config")):
            return self
        file = Path(config).resolve()
        in_commit = worktree.repository.is_committed(file) and worktree.counterpart(file).is_file()
        return self.changed({"--config": worktree.counterpart(file) if in_commit else file})

    @property
    def _assignments(self) -> list[str]:
        return list(self.options.get("--set") or ())


def _absolute(value: object) -> str | None:
    """None for a hub name, and for a path that only the build will make."""
    return str(Path(value).resolve()) if isinstance(value, str | Path) and Path(value).exists() else None
