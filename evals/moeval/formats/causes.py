"""Why a check failed, and the causes that a user accepts."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat, StringConstraints

from moeval.util.schema import Frozen


class Cause(Frozen):
    kind: str  # such as `routed_scale` or `expert`
    text: str
    size: float | None = None  # in the unit of `Accepted.up_to`
    layer: int | None = None  # the decoder layer, counted from 0
    expert: int | None = None
    rank: int | None = None  # of `ranks` expert-parallel ranks
    ranks: int | None = None
    length: int | None = None  # in tokens


class Accepted(Frozen):
    """A way in which an engine differs on purpose."""

    cause: Annotated[str, Field(min_length=1)]  # a `Cause.kind`
    up_to: PositiveFloat
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


# One may be written without the list around it.
Acceptances = Annotated[
    tuple[Accepted, ...], BeforeValidator(lambda given: [given] if isinstance(given, Mapping) else given)
]
