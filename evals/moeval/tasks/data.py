"""MMLU and GSM8K from a folder in their authors' layout, or from a download of the hub's Parquet files."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from pyarrow import ArrowException, parquet

from moeval.util.errors import BadInput, first_line
from moeval.util.files import read_verbatim

Splits = dict[str, list[dict[str, Any]]]
MAX_BYTES = 64 * 2**20
_LETTERS = ["A", "B", "C", "D"]
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_DECLARED_SEPARATOR = re.compile(r'"?sep=([,;\t])"?[,;\t]*\r?\n', re.IGNORECASE)


def gsm8k(folder: Path) -> Splits:
    root = folder / "gsm8k"
    return {
        split: _from_hub(root / "main", split, ["question", "answer"]) or _questions(root / f"{split}.jsonl")
        for split in ("train", "test")
    }


def mmlu(folder: Path, subject: str) -> Splits:
    root = folder / "mmlu"
    return {
        split: _from_hub(root / subject, split, ["question", "choices", "answer"])
        or _choices(root / split / f"{subject}_{split}.csv")
        for split in ("dev", "test")
    }


def _from_hub(folder: Path, split: str, columns: list[str]) -> list[dict[str, Any]]:
    if not (shards := _shards(folder, split)):
        return []
    where = shards[0] if len(shards) == 1 else folder / f"{split}-*.parquet"
    try:
        docs = parquet.read_table(shards, columns=columns, partitioning=None).to_pylist()
    except (OSError, ValueError, ArrowException) as error:
        raise BadInput(f"{where} is truncated, corrupt or not this data set: {first_line(error):.400}") from None
    for number, doc in enumerate(docs):
        if not _is_whole(doc):
            raise BadInput(f"{where}: row {number} lacks a valid {' or '.join(columns)}")
    return docs


def _shards(folder: Path, split: str) -> list[Path]:
    """pyarrow reads the files that it is given, and cannot know that one is missing or there twice."""
    paths = sorted(folder.glob(f"{split}-*.parquet"))
    numbered = {path: found for path in paths if (found := re.search(r"(\d*)-of-(\d+)", path.name))}
    for path, found in numbered.items():
        for held in (len(paths), len({other[1] for other in numbered.values()})):
            if held != int(found[2]):
                raise BadInput(f"{path} is one of {int(found[2])} {split} files, and its folder holds {held}")
    return paths


def _is_whole(row: dict[str, Any]) -> bool:
    if "choices" not in row:
        return all(isinstance(text, str) for text in row.values())
    texts = [row["question"], *row["choices"]] if isinstance(row["choices"], list) else []
    return [type(value) for value in (*texts, row["answer"])] == [str] * 5 + [int] and 0 <= row["answer"] < 4


def _open(path: Path) -> io.StringIO:
    text = read_verbatim(path, MAX_BYTES)
    if not text.strip():
        raise BadInput(f"data file {path} is empty")
    # In a file of LF lines, a CRLF is a cell's own text, as in one of MMLU's shots.
    return io.StringIO(text, newline="" if re.search("(?<!\r)\n", text) else None)


def _questions(path: Path) -> list[dict[str, Any]]:
    docs = []
    for number, line in enumerate(_open(path), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            docs.append({"question": row["question"] + "", "answer": row["answer"] + ""})
        except (ValueError, KeyError, TypeError):
            raise BadInput(f"{path}:{number}: expected a JSON object with text in `question` and `answer`") from None
    return docs


class _BadRow(Exception):
    def __init__(self, line: int, cells: int, problem: str) -> None:
        super().__init__(problem)
        self.line, self.cells = line, cells


def _choices(path: Path) -> list[dict[str, Any]]:
    """The separator is the one that gives every row its six cells, unless a first line such as `sep=;` names it."""
    lines = list(_open(path))
    separators = list(_SEPARATORS)
    if declared := _DECLARED_SEPARATOR.fullmatch(lines[0]):
        separators, lines[0] = [declared[1]], "\n"
    readings, failures = {}, []
    for separator in separators:
        try:
            readings[_SEPARATORS[separator]] = _separated(lines, separator)
        except _BadRow as failure:
            failures.append(failure)
    if not readings:
        furthest = max(failures, key=lambda failure: (failure.line, failure.cells))
        raise BadInput(f"{path}:{furthest.line}: {furthest}")
    if not (docs := next(iter(readings.values()))):
        raise BadInput(f"data file {path} is empty")
    if len(readings) > 1:
        raise BadInput(f"{path} could be separated by {' or '.join(readings)}; say which in a first line such as sep=,")
    return docs


def _separated(lines: list[str], separator: str) -> list[dict[str, Any]]:
    docs, name = [], _SEPARATORS[separator]
    reader = csv.reader(lines, delimiter=separator, strict=True)  # or it drops stray quotes from a cell's text
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            # A single cell that starts with a space is left alone: the authors' files have some.
            if any(re.match(' +"', cell) for cell in row) or (row[1:] and all(cell[:1] == " " for cell in row[1:6])):
                problem = f"remove the spaces after the {name}: they would be read as part of the cells"
                raise _BadRow(reader.line_num, len(row), problem)
            if len(row) < 6 or "".join(row[6:]).strip() or (letter := row[5].strip().upper()) not in _LETTERS:
                problem = f"expected a question, four choices and a letter A to D, separated by {name}"
                raise _BadRow(reader.line_num, len(row), problem)
            if not all(cell.strip() for cell in row[:5]):
                problem = "the question or a choice is empty; pandas, for one, saves the choice `None` that way"
                raise _BadRow(reader.line_num, len(row), problem)
            docs.append({"question": row[0], "choices": row[1:5], "answer": _LETTERS.index(letter)})
    except csv.Error as error:
        problem = f"{error}; a cell that holds a quote needs quotes around it, and its own doubled"
        # The right separator finds a bad quote where the wrong ones find a single cell.
        raise _BadRow(reader.line_num, 2 * (separator in lines[reader.line_num - 1]), problem) from None
    return docs
