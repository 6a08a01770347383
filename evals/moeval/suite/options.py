"""The plugin's command-line options."""

import argparse
import math
import re

import pytest

MARKERS = (
    "accuracy: a test of an AccuracySuite",
    "nightly: too long for a pull request",
    "gpu(count=1, memory_gb=0, min_sm=0): the GPUs that an AccuracySuite test leases; it skips without them",
)


def declare(parser: pytest.Parser) -> None:
    add = parser.getgroup("moeval", "accuracy gates").addoption
    add("--moeval-data", metavar="DIR", help="A folder with MMLU and GSM8K. Default: MOEVAL_DATA, or the hub.")
    add("--moeval-references", metavar="DIR", help="The references folder. Default: references, in the rootdir.")
    add("--moeval-no-reference", action="store_true", help="Only measure a task that has no reference.")
    add("--moeval-fail-fast", action="store_true", help="End each case at its first failed check.")
    add("--moeval-in-process", action="store_true", help="For debuggers: no child process, timeout or GPU lease.")
    add("--moeval-timeout", metavar="MINUTES", type=minutes, default=180, help="For each case. Default: 180.")
    add("--moeval-cases-per-gpu", metavar="N", type=_count, help="Let N small cases share a card. Default: 1.")
    add("--moeval-list", metavar="FILE", action="append", default=[], help="Run only the tests that FILE lists.")
    add("--moeval-waives", metavar="FILE", action="append", default=[], help="SKIP, XFAIL and TIMEOUT entries.")
    add("--moeval-strict", action="store_true", help="Fail if a case skips without a waive, or none is judged.")
    add("--moeval-shard", metavar="I/N", type=_shard, help="Run the I-th of N parts, balanced by past durations.")
    add("--moeval-out", metavar="DIR", help="The results folder. Default: one in pytest's cache.")
    add("--moeval-night", metavar="NAME", type=_name, help="Sessions with one name are reported as one night.")
    add("--moeval-resume", action="store_true", help="Reuse the night's results where nothing has changed.")


def about_the_night(option: argparse.Namespace) -> bool:
    """Whether an option was given that has to act even if no case is collected."""
    return any(getattr(option, f"moeval_{name}") for name in ("list", "waives", "strict", "shard", "out", "resume"))


def minutes(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of minutes above 0, not {text!r}")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, not {text!r}")
    return int(index), int(count)


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", text):
        raise argparse.ArgumentTypeError(f"expected a folder name of letters, digits and _.+-, not {text!r}")
    return text
