"""Which checks the words of `--checks` and `checks=` stand for."""

from collections.abc import Collection

from moeval.formats.evidence import Reference
from moeval.util.errors import BadInput
from moeval.verdict import registry
from moeval.verdict.check import Check

ALL, DEFAULT, QUICK = GROUPS = ("all", "default", "quick")


def validate(words: Collection[str]) -> None:
    if not words or set(words) - {*registry.names(), *GROUPS}:
        raise BadInput(f"checks must be some of {', '.join([*registry.names(), *GROUPS])}, not {list(words)}")


def asked_for(check: Check, words: Collection[str]) -> bool:
    return check.name in words or ALL in words


def candidates(words: Collection[str]) -> list[Check]:
    """The checks that may run, before any row is known."""
    return [
        check
        for check in registry.load(registry.names())
        if asked_for(check, words)
        or (check.default and (DEFAULT in words or (QUICK in words and not check.needs.items)))
    ]


def held_back(words: Collection[str], reference: Reference | None) -> list[str]:
    """The default checks that are not a default with this row."""
    return [c.name for c in candidates(words) if not (asked_for(c, words) or c.default_with(reference))]


def chosen(words: Collection[str], reference: Reference | None) -> list[Check]:
    left_out = held_back(words, reference)
    return [c for c in candidates(words) if c.name not in left_out and (reference or not c.needs.reference)]
