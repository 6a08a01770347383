"""Lists of the likeliest tokens, one for each position, packed into a string that takes a third of their JSON."""

import base64
import binascii
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

COMPARED = 16  # tokens that a reference keeps at each position
ASKED_FOR = 20  # of an engine, so that rounding seldom pushes one of those off its list
UNIDENTIFIED = -1  # the key for listed tokens that the engine did not name clearly
_ABSENT = -2  # fills a short list
_STEPS_PER_NAT, _DEEPEST = 1024, 2**16 - 1
_CELL_BYTES = 6
_MAX_BYTES = 2**22


class TopLists(NamedTuple):
    """[positions, ranks], likeliest first."""

    tokens: "np.ndarray"
    logprobs: "np.ndarray"

    @property
    def listed(self) -> "np.ndarray":
        return self.tokens != _ABSENT


def pack(lists: Sequence[Mapping[int, float]], width: int) -> str | None:
    """None if every list is empty."""
    import numpy as np

    if not any(lists):
        return None
    tokens, logprobs = np.full((len(lists), width), _ABSENT, "<i4"), np.full((len(lists), width), -np.inf)
    for position, listed in enumerate(lists):
        ranked = sorted(listed, key=lambda token: -listed[token])[:width]
        tokens[position, : len(ranked)] = ranked
        logprobs[position, : len(ranked)] = [listed[token] for token in ranked]
    depths = np.clip(np.round(-logprobs * _STEPS_PER_NAT), 0, _DEEPEST)
    steps = np.diff(depths, prepend=0).astype("<u2")
    # Byte by byte, since the high ones are nearly all alike.
    planes = b"".join(array.reshape(-1, 1).view(np.uint8).T.tobytes() for array in (tokens, steps))
    return base64.b64encode(bytes([width]) + zlib.compress(planes, 9)).decode()


def unpack(packed: str) -> TopLists:
    import numpy as np

    width, planes = _planes(packed)
    cells = np.frombuffer(planes, np.uint8).reshape(_CELL_BYTES, -1).T
    tokens, steps = (cells[:, :4].copy().view("<i4"), cells[:, 4:].copy().view("<u2"))
    return TopLists(tokens.reshape(-1, width), steps.reshape(-1, width).cumsum(1) / -_STEPS_PER_NAT)


def as_mappings(packed: str) -> list[dict[int, float]]:
    rows = zip(*(array.tolist() for array in unpack(packed)), strict=True)
    return [{token: value for token, value in zip(*row, strict=True) if token != _ABSENT} for row in rows]


def positions(packed: str) -> int:
    width, planes = _planes(packed)
    return len(planes) // (_CELL_BYTES * width)


def _planes(packed: str) -> tuple[int, bytes]:
    try:
        content, inflater = base64.b64decode(packed, validate=True), zlib.decompressobj()
        planes = inflater.decompress(content[1:], _MAX_BYTES)
        if inflater.eof and content[0] and len(planes) % (_CELL_BYTES * content[0]) == 0:
            return content[0], planes
    except (binascii.Error, zlib.error):
        pass
    raise ValueError("corrupt: not a packed list of tokens")
