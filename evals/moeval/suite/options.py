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
    add("--moeval-in-process", action="store_true", help="For debuggers: no child process, timeout or GPU lease.")
    add("--moeval-timeout", metavar="MINUTES", type=minutes, default=180, help="For each case. Default: 180.")
    add("--moeval-cases-per-gpu", metavar="N", type=_count, help="Let N small cases share a card. Default: 1.")


def minutes(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of minutes above 0, not {text!r}")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
