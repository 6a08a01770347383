"""Reading the YAML that users write, within limits."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.scalarbool import ScalarBoolean

from moeval.errors import BadInput, first_line
from moeval.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with every alias written out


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
    try:
        _refuse_oversized(text, where)
        codec = yaml_codec()
        root = codec.compose(text)
        if last_key_wins and root and root.id == "mapping":
            root.value = list({str(key.value): (key, value) for key, value in root.value}.values())
        return root and codec.constructor.construct_document(root)
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise BadInput(f"{where}{line}: not valid YAML: {' '.join(problem.split()):.160}") from None


def overridden(text: str, key: str) -> list[tuple[int, Any]]:
    """The line and value of each top-level `key` that a later one replaces, in text that `load_yaml` has accepted."""
    codec = yaml_codec()
    listings = [(name.start_mark.line + 1, value) for name, value in codec.compose(text).value if name.value == key]
    return [(line, plain(codec.constructor.construct_document(value))) for line, value in listings[:-1]]


def plain(value: Any) -> Any:
    """Without ruamel's subclasses, which hold comments and formatting."""
    if isinstance(value, dict):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain(inner) for inner in value]
    if isinstance(value, bool | ScalarBoolean):
        return bool(value)
    return next((kind(value) for kind in (int, float, str) if isinstance(value, kind)), value)


def _refuse_oversized(text: str, where: str) -> None:
    """Measured on the parser's events, before anything recurses or an alias is followed."""
    anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's count of values, and its depth
    opened: list[tuple[str | None, int, int]] = []  # anchor, and the count and deepest level before it
    count = deepest = 0
    for event in yaml_codec().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count, deepest))
            anchored[event.anchor] = (MAX_VALUES + 1, 0)  # an alias inside its own anchor has no end
            count, deepest = count + 1, len(opened)
        elif isinstance(event, events.CollectionEndEvent):
            anchor, count_before, deepest_before = opened.pop()
            anchored[anchor] = (count - count_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, events.AliasEvent):
            values, depth = anchored.get(event.anchor, (1, 0))
            count, deepest = count + values, max(deepest, len(opened) + depth)
        elif isinstance(event, events.ScalarEvent):
            count += 1
        if deepest > MAX_DEPTH:
            raise BadInput(f"{where}:{event.start_mark.line + 1}: nested more than {MAX_DEPTH} levels deep")
        if count > MAX_VALUES:
            raise BadInput(f"{where}:{event.start_mark.line + 1}: over {MAX_VALUES:,} values with aliases written out")
