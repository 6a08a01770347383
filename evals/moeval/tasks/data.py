"""MMLU and GSM8K from a folder in their authors' layout, or from a download of the hub's Parquet files."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from pyarrow import parquet

from moeval.errors import BadInput, first_line
from moeval.files import read_verbatim

Splits = dict[str, list[dict[str, Any]]]
MAX_BYTES = 64 * 2**20
_LETTERS = ["A", "B", "C", "D"]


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
    docs = []
    for path in _shards(folder, split):
        try:
            rows = parquet.read_table(path, columns=columns).to_pylist()
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} is truncated, corrupt or not this data set: {first_line(error):.100}") from None
        for number, row in enumerate(rows):
            if not _is_whole(row):
                raise BadInput(f"{path}: row {number} lacks a valid {' or '.join(columns)}")
        docs += rows
    return docs


def _shards(folder: Path, split: str) -> list[Path]:
    paths = sorted(folder.glob(f"{split}-*.parquet"))
    for path in paths:
        if (total := re.search(r"-of-(\d+)", path.name)) and int(total[1]) != len(paths):
            raise BadInput(f"{path} is one of {int(total[1])} {split} files, and its folder holds {len(paths)}")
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


def _choices(path: Path) -> list[dict[str, Any]]:
    docs = []
    reader = csv.reader(_open(path))
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            # A single cell that starts with a space is left alone: the authors' files have some.
            if any(re.match(' +"', cell) for cell in row) or (row[1:] and all(cell[:1] == " " for cell in row[1:6])):
                raise csv.Error("remove the spaces after the commas: they would be read as part of the cells")
            if len(row) < 6 or "".join(row[6:]).strip() or (letter := row[5].strip().upper()) not in _LETTERS:
                raise csv.Error("expected a question, four choices and a letter A to D, separated by commas")
            docs.append({"question": row[0], "choices": row[1:5], "answer": _LETTERS.index(letter)})
    except csv.Error as error:
        raise BadInput(f"{path}:{reader.line_num}: {error}") from None
    if not docs:
        raise BadInput(f"data file {path} is empty")
    return docs
