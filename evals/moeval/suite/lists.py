"""Test lists and waive files as TensorRT-LLM writes them: a node id a line, then SKIP, XFAIL or TIMEOUT."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from moeval.suite.gpus import Gpu
from moeval.suite.options import minutes
from moeval.util.errors import BadInput
from moeval.util.files import read_text
from moeval.util.schema import Frozen

_MAX_BYTES = 16 * 2**20
_KEYWORD = r"[\s,]+(SKIP|XFAIL|TIMEOUT|ISOLATION)\b"
_COMMENT_OR_END = r"\s+#|$"
_NEXT = rf"(?={_KEYWORD}|{_COMMENT_OR_END})"
_TEST = re.compile(rf"(?:full:([^/]+)/)?([^\[]+?(?:\[.*?\])?){_NEXT}", re.IGNORECASE)
_MARK = re.compile(rf"{_KEYWORD}(?:\s*\((.*?)\))?{_NEXT}", re.IGNORECASE)


class Entry(Frozen):
    where: str  # file and line
    test: str
    only_on: str | None = None
    skip: str | None = None
    xfail: str | None = None
    minutes: float | None = None

    def names(self, node_id: str) -> bool:
        """A folder, file, class or function stands for all the tests in it."""
        return node_id.startswith(self.test) and bool(re.match(r"$|::|\[|/", node_id[len(self.test) :]))

    def holds_on(self, gpus: Sequence[Gpu]) -> bool:
        """`full:sm90/` and `full:H100/` limit a waive to such GPUs."""
        wanted = _words(self.only_on or "") - {"dgx"}
        return not self.only_on or any(wanted <= _words(f"{gpu.name} sm{gpu.sm}") for gpu in gpus)


def read(path: Path, *, waives: bool) -> list[Entry]:
    lines = read_text(path, _MAX_BYTES).splitlines()
    numbered = [(f"{path}:{number}", line.strip()) for number, line in enumerate(lines, 1)]
    entries = [_entry(line, where) for where, line in numbered if line and not line.startswith("#")]
    for entry in entries:
        if waives and not (entry.skip or entry.xfail or entry.minutes):
            raise BadInput(f"{entry.where}: a waive needs SKIP (reason), XFAIL or TIMEOUT (minutes) after its test")
        if entry.only_on and not waives:
            raise BadInput(f"{entry.where}: full:{entry.only_on}/ belongs in a waive file, not in a test list")
    if not entries and not waives:
        raise BadInput(f"{path} lists no test")
    return entries


def _entry(line: str, where: str) -> Entry:
    test = _TEST.match(line)
    position, marks = test.end() if test else 0, {}
    while mark := _MARK.match(line, position):
        position, marks[mark[1].upper()] = mark.end(), (mark[2] or "").strip()
    if test is None or not re.match(_COMMENT_OR_END, line[position:]):
        raise BadInput(f"{where}: expected a node id, then SKIP (reason), XFAIL or TIMEOUT (minutes): {line!r:.200}")
    try:
        limit = minutes(marks["TIMEOUT"]) if "TIMEOUT" in marks else None
    except argparse.ArgumentTypeError as error:
        raise BadInput(f"{where}: TIMEOUT: {error}") from None
    reasons = {word.lower(): marks[word] or f"waived at {where}" for word in ("SKIP", "XFAIL") if word in marks}
    return Entry(where=where, test=test[2].removeprefix("./").rstrip("/"), only_on=test[1], minutes=limit, **reasons)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
