"""MMLU and GSM8K from a folder in their authors' layout, with the columns that the hub's copies have."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from moeval.errors import BadInput

Splits = dict[str, list[dict[str, Any]]]
_LETTERS = ["A", "B", "C", "D"]


def gsm8k(folder: Path) -> Splits:
    return {split: _questions(folder / "gsm8k" / f"{split}.jsonl") for split in ("train", "test")}


def mmlu(folder: Path, subject: str) -> Splits:
    return {split: _choices(folder / "mmlu" / split / f"{subject}_{split}.csv") for split in ("dev", "test")}


def _open(path: Path) -> io.StringIO:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read data file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"data file {path} is not UTF-8 text") from None
    if not text.strip():
        raise BadInput(f"data file {path} is empty")
    return io.StringIO(text)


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
    for row in reader:
        if not "".join(row).strip():
            continue
        if len(row) != 6 or row[5].strip().upper() not in _LETTERS:
            raise BadInput(
                f"{path}:{reader.line_num}: expected a question, four choices and a letter A to D, separated by commas"
            )
        docs.append({"question": row[0], "choices": row[1:5], "answer": _LETTERS.index(row[5].strip().upper())})
    return docs
