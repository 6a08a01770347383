"""Makes a step run the commit's code, where the user's environment points at their own checkout."""

import os
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from moeval.diagnose.bisect.repository import Repository, Worktree, environment


def environment_for(worktree: Worktree) -> dict[str, str]:
    """Each search path has the worktree's folders ahead of the checkout's."""
    repository, variables = worktree.repository, environment()
    implied = {"PYTHONPATH": [*sys.path, *_installed_from(repository)]}
    for name in ("PYTHONPATH", "PATH", "LD_LIBRARY_PATH"):
        given = [str(Path(entry).absolute()) for entry in variables.get(name, "").split(os.pathsep) if entry]
        folders = dict.fromkeys(Path(entry).resolve() for entry in [*given, *implied.get(name, ())])
        moved = [str(worktree.counterpart(folder)) for folder in folders if folder.is_relative_to(repository.root)]
        if moved or given:
            variables[name] = os.pathsep.join(moved + given)
    # Python takes a file of the same size and second for the same file, and the checkout must get no __pycache__.
    return variables | {"PYTHONDONTWRITEBYTECODE": "1", "PWD": str(worktree.folder)}


def taken_from_checkout(repository: Repository, imported: Iterable[str]) -> Path | None:
    """A source file that git tracks, or a library built beside one. An untracked adapter is the user's to keep."""
    folders = {file.parent for file in repository.tracked}
    files = (Path(name).resolve() for name in imported if Path(name).is_absolute())
    return next((f for f in files if f in repository.tracked or (f.suffix == ".so" and f.parent in folders)), None)


def _installed_from(repository: Repository) -> Iterator[str]:
    """An editable install may reach a package through an import hook, with no entry in `sys.path`."""
    packages = {file.parent for file in repository.tracked if file.name == "__init__.py"}
    for package in sorted(packages):
        if package.parent not in packages and package.name.isidentifier():
            spec = getattr(sys.modules.get(package.name), "__spec__", None) or find_spec(package.name)
            if spec and spec.origin and Path(spec.origin).resolve().parent == package:
                yield str(package.parent)
