"""Nested settings, as they come from YAML files and `--set KEY=VALUE`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from moeval.util.errors import BadInput
from moeval.util.yamlfile import load_yaml, plain, read_yaml

Settings = dict[str, Any]


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, key by key. A dotted key means nesting."""
    merged: Settings = {}
    for layer in layers:
        for dotted, value in layer.items():
            key, _, rest = str(dotted).partition(".")
            value = {rest: value} if rest else value
            if isinstance(value, Mapping):
                value = merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
            merged[key] = list(value) if isinstance(value, list | tuple) else value
    return merged


def flatten(settings: Mapping[str, Any]) -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


class FileSettings(Settings):
    """Settings that know which line each came from."""

    def __init__(self, content: Any, path: Path) -> None:
        super().__init__(merge(_whole_characters(plain(content), str(path))))
        self.path = path
        self.lines = dict(_lines(content))

    def locate(self, key: str) -> str | None:
        """The file and line of `key`, which may name a whole section, or an entry of a list."""
        parts = key.split(".")
        found = self.lines.get(key) or (parts[-1].isdecimal() and self.lines.get(".".join(parts[:-1])))
        return f"{self.path}:{found}" if found else None


def _lines(content: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, place in (content.lc.data or {}).items():
        yield f"{prefix}{key}", place[0] + 1
        if isinstance(content[key], Mapping):
            yield from _lines(content[key], f"{prefix}{key}.")


def _whole_characters(value: Any, where: str) -> Any:
    """JSON spells an emoji as two escapes, which YAML reads as two halves of a character."""
    if isinstance(value, dict):
        return {key: _whole_characters(inner, where) for key, inner in value.items()}
    if isinstance(value, list):
        return [_whole_characters(inner, where) for inner in value]
    try:
        return value.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(value, str) else value
    except UnicodeDecodeError:
        raise BadInput(f"{where}: {value!a:.60} holds half of a character") from None


def from_file(path: Path) -> Settings:
    content = read_yaml(path)
    if content is None:
        return {}
    if not isinstance(content, Mapping):
        raise BadInput(f"{path}: expected `key: value` settings")
    return FileSettings(content, path)


def from_assignments(assignments: Iterable[str]) -> Settings:
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip() or not text.strip():
            raise BadInput(f"--set takes KEY=VALUE, not {assignment!r}")
        refusal = BadInput(f"--set {key}: {text!r} is not a YAML value; put text in double quotes")
        try:
            value = plain(load_yaml(text, key))
        except BadInput:
            raise refusal from None
        if str(value).count("#") < text.count("#"):  # YAML dropped the rest as a comment
            raise refusal
        layers.append({key.strip(): _whole_characters(value, f"--set {key}")})
    return merge(*layers)
