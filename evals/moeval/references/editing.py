"""Puts one row into a references file's text, and leaves every other line as it is."""

import io
import textwrap
from typing import Any

from moeval.errors import BadInput
from moeval.yamlfile import load_yaml, plain, yaml_codec


def put_row(text: str, model: str, index: int | None, row: dict[str, Any], where: str) -> str:
    """Lays `row` over the model's row at `index`, or adds it after the last."""
    document = load_yaml(text, where, last_key_wins=True) or {}
    expected = plain(document)
    rows = expected[model] = expected.get(model) or []
    if index is None:
        rows.append(row)
    else:
        rows[index] |= row
    try:
        edited = _splice(text, document, model, index, row)
        if plain(load_yaml(edited, where, last_key_wins=True)) == expected:
            return edited
    except (BadInput, LookupError, TypeError, ValueError):
        pass
    raise BadInput(
        f"{where}: cannot change the rows of {model!r} without changing others; "
        "write them out, each starting with '- ', with no anchors or brackets"
    )


def _splice(text: str, document: Any, model: str, index: int | None, row: dict[str, Any]) -> str:
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []
    if model not in document:
        return "".join(lines) + _dump({model: [row]})
    heading = document.lc.key(model)[0]
    entries: Any = document[model] or []
    starts = [entries.lc.item(place)[0] for place in range(len(entries))]
    next_model = min((line for line, *_ in document.lc.data.values() if line > heading), default=len(lines))
    end = [*starts, next_model][-1 if index is None else index + 1]
    while not lines[end - 1].strip() or lines[end - 1].lstrip().startswith("#"):
        end -= 1  # comments after a row belong to what follows it
    indent = " " * lines[starts[0]].index("-") if starts else "  "
    start = end if index is None else starts[index]
    new = _dump([row]) if index is None else _updated(lines[start:end], row)
    return "".join([*lines[:start], textwrap.indent(new, indent), *lines[end:]])


def _updated(lines: list[str], row: dict[str, Any]) -> str:
    entries = load_yaml(textwrap.dedent("".join(lines)), "")
    origin = entries[0].setdefault("moeval", {})
    for key in set(origin) - set(row["moeval"]):
        del origin[key]
    origin.update(row["moeval"])
    entries[0].update(row | {"moeval": origin})
    new = _dump(entries)
    orphans = [line.lstrip() for line in lines if line.lstrip().startswith("#") and line.strip() not in new]
    return "".join(orphans) + new


def _dump(value: Any) -> str:
    codec, stream = yaml_codec(), io.StringIO()
    if isinstance(value, list):
        codec.indent(mapping=2, sequence=2, offset=0)
    codec.dump(value, stream)
    return stream.getvalue()
