"""When, and with which code and weights, a run was made."""

import datetime
import shutil
import subprocess
from importlib.metadata import version

from moeval.formats.run import Provenance

_PACKAGES = ("moeval", "torch", "transformers", "lm_eval")


def collect(weights: str) -> Provenance:
    return Provenance(
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        commit=commit(),
        weights=weights,
        versions={package: version(package) for package in _PACKAGES},
    )


def commit() -> str | None:
    if shutil.which("git") is None:
        return None
    described = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(described, capture_output=True, text=True, check=False).stdout.strip() or None
