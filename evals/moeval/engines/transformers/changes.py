"""Attributes of a model that hold for one of the sequences that stream through it, and not for the others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple


class Change(NamedTuple):
    owner: Any
    name: str
    value: Any


# What the running coroutine's changes replaced, oldest first.
_replaced: ContextVar[tuple[Change, ...]] = ContextVar("replaced", default=())


def around(module: Any, wrapper: Callable[..., Any]) -> Change:
    """`wrapper` is called with the module's present `forward`, and then with its arguments."""
    return Change(module, "forward", partial(wrapper, module.forward))


@contextmanager
def applied(changes: Sequence[Change]) -> Iterator[None]:
    with ExitStack() as undo:
        replaced = tuple(_set(change, undo) for change in changes)
        undo.callback(_replaced.reset, _replaced.set(_replaced.get() + replaced))
        yield


@contextmanager
def suspended() -> Iterator[None]:
    """Gives the model back as it was, while other coroutines run."""
    with ExitStack() as redo:
        for change in reversed(_replaced.get()):
            _set(change, redo)
        yield


def _set(change: Change, undo: ExitStack) -> Change:
    before = change._replace(value=getattr(change.owner, change.name))
    setattr(*change)
    undo.callback(setattr, *before)
    return before
