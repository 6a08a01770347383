"""Nested settings, as they come from YAML files and `--set KEY=VALUE`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from moeval.errors import BadInput
from moeval.files import read_yaml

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


def from_file(path: Path) -> Settings:
    content = read_yaml(path)
    if not isinstance(content, Mapping):
        raise BadInput(f"{path}: expected `key: value` settings")
    return merge(content)


def from_assignments(assignments: Iterable[str]) -> Settings:
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip() or not text.strip():
            raise BadInput(f"--set takes KEY=VALUE, not {assignment!r}")
        try:
            layers.append({key.strip(): YAML(typ="safe").load(text)})
        except YAMLError:
            raise BadInput(f"--set {key}: {text!r} is not a YAML value; put text in double quotes") from None
    return merge(*layers)
