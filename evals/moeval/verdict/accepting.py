"""The causes that a row, a test or a command accepts."""

from collections.abc import Sequence
from typing import Any

from moeval.formats.causes import Acceptances, Accepted
from moeval.formats.evidence import Reference
from moeval.util.errors import BadInput, suggestion
from moeval.util.schema import Frozen, parse
from moeval.verdict import registry


class _Argument(Frozen):
    accept: Acceptances


def of_row(reference: Reference | None) -> tuple[Accepted, ...]:
    return reference.row.moeval.accept if reference and reference.row.moeval else ()


def from_test(given: Any) -> tuple[Accepted, ...]:
    return parse(_Argument, {"accept": given}, "gate.check").accept


def from_option(text: str) -> Accepted:
    cause, _, rest = text.partition("=")
    bound, _, reason = rest.partition(":")
    if not reason.strip():
        raise BadInput(f"--accept {text!r}: give a cause, a bound and a reason, as in 'rope=0.2:our table is shorter'")
    return parse(Accepted, {"cause": cause.strip(), "up_to": bound.strip(), "reason": reason}, "--accept")


def validate(accepted: Sequence[Accepted], where: str) -> None:
    """A mistyped cause would accept nothing, in silence."""
    causes = [each.cause for each in accepted]
    kinds = [kind for check in registry.load(registry.names() if causes else ()) for kind in check.kinds]
    for cause in causes:
        if cause not in kinds:
            hint = suggestion(cause, kinds) or f"; those are {', '.join(kinds)}"
            raise BadInput(f"{where}: {cause!r} is not a cause that can be accepted{hint}")
        if causes.count(cause) > 1:
            raise BadInput(f"{where}: {cause!r} is accepted twice")
