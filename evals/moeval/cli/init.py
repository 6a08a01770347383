"""`moeval init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from moeval import canary
from moeval.gate.case import DEFAULT_REFERENCES
from moeval.report.terminal import printable
from moeval.util.errors import BadInput
from moeval.util.files import write_atomically

_STARTER = Path(__file__).parent / "starter"
_TEST = Path("tests/accuracy/test_moe_accuracy.py")
_WORKFLOW = Path(".github/workflows/moeval-nightly.yml")


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The repository's root.")] = Path()) -> None:
    """Write a working suite: a test class for the bundled canary, its references, and a nightly job."""
    sources = {_TEST: _STARTER / "test_moe_accuracy.py.txt", _WORKFLOW: _STARTER / "nightly.yml"}
    for pattern in ("*.yaml", "evidence/*/canary*"):
        sources |= {DEFAULT_REFERENCES / f.relative_to(canary.REFERENCES): f for f in canary.REFERENCES.glob(pattern)}
    contents = {folder / target: source.read_bytes() for target, source in sources.items()}
    for target, content in contents.items():
        if target.exists() and not (target.is_file() and target.read_bytes() == content):
            raise BadInput(f"{target} exists, and init overwrites nothing; move it away first")
    for target, content in contents.items():
        write_atomically(target, content)
    for written in (_TEST, DEFAULT_REFERENCES, _WORKFLOW):
        print(printable(f"wrote {folder / written}"))
    print(f"next:\n  {printable(shlex.join(['pytest', str(folder / _TEST)]))}")
