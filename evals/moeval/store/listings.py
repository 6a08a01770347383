"""A references file as plain values, each row with its line, fast enough for thousands of rows.

ruamel says what a file means and what is wrong with it, but takes a second for a few hundred rows. So libyaml parses
what the two read alike, ruamel's YAML 1.2 rules type its scalars, and any other file goes to ruamel whole.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from ruamel.yaml import YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.nodes import ScalarNode

from moeval.util import yamlfile
from moeval.util.errors import BadInput

MAX_BYTES = 8 * 2**20  # about 20,000 recorded rows
# The two parsers disagree about tabs, line breaks other than LF, and a stray BOM.
_DISPUTED = "\t\r\x85\u2028\u2029\ufeff"
_MERGE = object()  # the key `<<`
_KEY_TYPES = {str, type(_MERGE)}


@dataclass(frozen=True)
class Listing:
    """A model's name and what is under it. Lines count from 1."""

    model: Any
    line: int
    rows: Any
    row_lines: list[int]


@dataclass(frozen=True)
class Listings:
    models: Mapping[Any, Listing]  # the last listing of each, which is the one that PyYAML keeps
    hidden: list[Listing]  # the earlier ones


@functools.lru_cache(maxsize=4)  # a night looks many rows up in one file
def parse_listings(text: str, where: str) -> Listings:
    """The result is shared between callers, who must not change it."""
    try:
        listed = list(_Builder(text, where).listings())
    except (yaml.YAMLError, _Unusual):
        listed = _by_ruamel(text, where)
    models = {listing.model: listing for listing in listed}
    for listing in models.values():  # every model, so that a mis-indented row cannot pass for a missing one
        if listing.rows is not None and not isinstance(listing.rows, list):
            raise BadInput(
                f"{where}:{listing.line}: expected a list of rows under {listing.model!r}, each starting with '- '"
            )
    return Listings(models, [listing for listing in listed if models[listing.model] is not listing])


def _by_ruamel(text: str, where: str) -> list[Listing]:
    document = yamlfile.load_yaml(text, where, last_key_wins=True)
    if document is None:
        return []
    if not isinstance(document, CommentedMap):
        raise BadInput(f"{where}: expected model names, each with a list of rows")
    places = document.lc.data or {}
    last = [(model, places.get(model, [0])[0] + 1, rows) for model, rows in document.items()]
    return [
        Listing(yamlfile.plain(model), line, yamlfile.plain(rows), _lines_of(rows))
        for model, line, rows in [*yamlfile.overridden(text, where), *last]
    ]


def _lines_of(rows: Any) -> list[int]:
    return [place[0] + 1 for place in (rows.lc.data or {}).values()] if isinstance(rows, CommentedSeq) else []


class _Unusual(Exception):
    """A tag, a directive, a key that is repeated or is not text, or anything else that is left to ruamel."""


class _Builder:
    """Values straight from libyaml's events: a tree of nodes between them would take most of the time."""

    def __init__(self, text: str, where: str) -> None:
        if any(character in text for character in _DISPUTED):
            raise _Unusual
        self._events = yamlfile.within_limits(iter(yaml.CBaseLoader(text).get_event, None), yaml.events, text, where)
        self._anchored: dict[str, tuple[Any, int, list[int]]] = {}
        self._typed = functools.cache(_scalar_reader())

    def listings(self) -> Iterator[Listing]:
        document: Any
        root: Any
        _, document, root = (next(self._events, None) for _ in range(3))
        if type(root) is not yaml.MappingStartEvent or root.tag or document.version or document.tags:
            raise _Unusual
        while type(key := next(self._events)) is not yaml.MappingEndEvent:
            if type(key) is not yaml.ScalarEvent or type(model := self._located(key)[0]) is not str:
                raise _Unusual
            rows, _, lines = self._located(next(self._events))
            yield Listing(model, key.start_mark.line + 1, rows, lines)
        if [type(event) for event in self._events] != [yaml.DocumentEndEvent, yaml.StreamEndEvent]:
            raise _Unusual

    def _located(self, event: Any) -> tuple[Any, int, list[int]]:
        """A value, its line, and its entries' lines if it is a list. An alias has those of its anchor."""
        kind, line = type(event), event.start_mark.line + 1
        if kind is yaml.AliasEvent and event.anchor in self._anchored:
            return self._anchored[event.anchor]
        if kind is yaml.AliasEvent or event.tag or event.anchor in self._anchored:
            raise _Unusual
        found: tuple[Any, int, list[int]]
        if kind is yaml.MappingStartEvent:
            found = self._mapping(), line, []
        elif kind is yaml.SequenceStartEvent:
            entries = []
            while type(entry := next(self._events)) is not yaml.SequenceEndEvent:
                entries.append(self._located(entry))
            found = [value for value, _, _ in entries], line, [start for _, start, _ in entries]
        else:
            found = event.value if event.style else self._typed(event.value), line, []
        if found[0] is _MERGE or (event.anchor and self._anchored.setdefault(event.anchor, found) is not found):
            raise _Unusual
        return found

    def _mapping(self) -> dict[Any, Any]:
        flat, typed = [], self._typed
        for event in self._events:
            if type(event) is yaml.ScalarEvent and not (event.anchor or event.tag):  # nearly all, so spared a call
                flat.append(event.value if event.style else typed(event.value))
            elif type(event) is yaml.MappingEndEvent:
                break
            else:
                flat.append(self._located(event)[0])
        keys, values = flat[::2], flat[1::2]
        if not _KEY_TYPES.issuperset(map(type, keys)) or _MERGE in values:
            raise _Unusual
        if len(mapping := dict(zip(keys, values, strict=True))) < len(keys):
            raise _Unusual
        if _MERGE in mapping:
            merged = mapping.pop(_MERGE)
            for source in merged if isinstance(merged, list) else [merged]:
                if not isinstance(source, dict):
                    raise _Unusual
                mapping |= {key: value for key, value in source.items() if key not in mapping}
        return mapping


def _scalar_reader() -> Callable[[str], Any]:
    """For a scalar without quotes. PyYAML's own rules are YAML 1.1's, where `no` is false and `010` is 8."""
    codec = yamlfile.yaml_codec()
    patterns, constructor = codec.resolver.versioned_resolver, codec.constructor

    def read(text: str) -> Any:
        if text == "<<":
            return _MERGE
        for tag, pattern in patterns.get(text[:1], ()):
            if pattern.match(text):
                try:
                    if tag.endswith(":float"):  # ruamel takes far longer, to remember how it was written
                        return float(text)
                    return yamlfile.plain(constructor.construct_object(ScalarNode(tag, text), deep=True))
                except (YAMLError, ValueError, IndexError):
                    raise _Unusual from None
        return text

    return read
