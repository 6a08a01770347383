"""Reading the YAML that users write, within limits."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.scalarbool import ScalarBoolean

from moeval.util.errors import BadInput, first_line
from moeval.util.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # for each MB of text, with every alias written out


def yaml_codec() -> YAML:
    """Round-trips comments and quotes, in TensorRT-LLM's indentation."""
    codec = YAML()
    codec.preserve_quotes = True
    codec.width = 4096
    codec.indent(mapping=2, sequence=4, offset=2)
    return codec


def read_yaml(path: Path) -> Any:
    return load_yaml(read_text(path, MAX_BYTES), str(path))


def load_yaml(text: str, where: str, *, last_key_wins: bool = False) -> Any:
    """A repeated key is an error, unless it is at the top level and `last_key_wins`, as it does in PyYAML."""
    with _parsing(where):
        for _ in within_limits(yaml_codec().parse(text), events, text, where):
            pass
        codec = yaml_codec()
        root = codec.compose(text)
        if last_key_wins and root and root.id == "mapping":
            root.value = list({str(key.value): (key, value) for key, value in root.value}.values())
        return root and codec.constructor.construct_document(root)


def overridden(text: str, where: str) -> list[tuple[Any, int, Any]]:
    """Each top-level key that a later one replaces, its line and its value, in text that `load_yaml` has accepted."""
    codec = yaml_codec()
    codec.allow_duplicate_keys = True  # nobody uses these values
    pairs, construct = codec.compose(text).value, codec.constructor.construct_document
    last = {str(key.value): key for key, _ in pairs}
    with _parsing(where):
        return [
            (construct(last[str(key.value)]), key.start_mark.line + 1, construct(value))
            for key, value in pairs
            if last[str(key.value)] is not key
        ]


@contextmanager
def _parsing(where: str) -> Iterator[None]:
    try:
        yield
    except (YAMLError, ValueError, IndexError) as error:  # the last two for a scalar such as 2026-13-01 or +_
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise BadInput(f"{where}{line}: not valid YAML: {' '.join(problem.split()):.160}") from None


def plain(value: Any) -> Any:
    """Without ruamel's subclasses, which hold comments and formatting."""
    if isinstance(value, dict):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain(inner) for inner in value]
    if isinstance(value, bool | ScalarBoolean):
        return bool(value)
    return next((kind(value) for kind in (int, float, str) if isinstance(value, kind)), value)


def within_limits(parsed: Iterable[Any], kinds: ModuleType, text: str, where: str) -> Iterator[Any]:
    """Passes a parser's events on, measured before anything recurses or an alias is followed. `kinds` defines them."""
    most = MAX_VALUES * max(1, math.ceil(len(text) / 2**20))
    anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's count of values, and its depth
    opened: list[tuple[str | None, int, int]] = []  # anchor, and the count and deepest level before it
    count = deepest = 0
    scalar = kinds.ScalarEvent
    for event in parsed:
        if type(event) is scalar:
            count += 1
        elif isinstance(event, kinds.CollectionStartEvent):
            opened.append((event.anchor, count, deepest))
            anchored[event.anchor] = (most + 1, 0)  # an alias inside its own anchor has no end
            count, deepest = count + 1, len(opened)
        elif isinstance(event, kinds.CollectionEndEvent):
            anchor, count_before, deepest_before = opened.pop()
            anchored[anchor] = (count - count_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, kinds.AliasEvent):
            values, depth = anchored.get(event.anchor, (1, 0))
            count, deepest = count + values, max(deepest, len(opened) + depth)
        if deepest > MAX_DEPTH:
            raise BadInput(f"{where}:{event.start_mark.line + 1}: nested more than {MAX_DEPTH} levels deep")
        if count > most:
            raise BadInput(f"{where}:{event.start_mark.line + 1}: over {most:,} values with aliases written out")
        yield event
