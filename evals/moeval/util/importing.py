"""Names such as `pkg.mod:fn`, whose module may lie in the current folder and not be installed."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moeval.util.errors import BadInput, first_line

_NAME = re.compile(r"(?!\d)(\w+)[\w.]*:(?!\d)\w[\w.]*")


def packages_named(values: Iterable[object]) -> list[str]:
    """The top-level package of each value that has the form `pkg.mod:name`."""
    return [match[1] for value in values if isinstance(value, str) and (match := _NAME.fullmatch(value))]


def make_importable(values: Iterable[object], *folders: Path) -> None:
    """Adds the current folder, or one of `folders`, to `sys.path`, which child processes and ranks inherit.

    Only a folder that a name needs is added: a `triton/` or `kernels/` in it would pass for the library.
    """
    for package in packages_named(values):
        importlib.invalidate_caches()
        if package not in sys.modules and find_spec(package) is None:
            holders = [str(f) for f in (Path.cwd(), *folders) if PathFinder.find_spec(package, [str(f)])]
            sys.path += holders


def resolve(name: str, what: str) -> Any:
    """The object that `name` stands for. `what` is the word for it in an error, such as "engine"."""
    make_importable([name])
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise BadInput(f"cannot load {what} {name!r}: {first_line(error)}") from None
