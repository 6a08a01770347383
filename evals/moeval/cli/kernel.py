"""`moeval kernel`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from moeval.cli.options import Json
from moeval.diagnose.kernel.checking import KernelCheck
from moeval.diagnose.kernel.sweeps import SWEEPS
from moeval.report.kernel import render
from moeval.util import settings
from moeval.util.errors import BadInput


def kernel(
    name: Annotated[str, Argument(metavar="KERNEL", help="pkg.mod:fn, or the name of a moe_backend.")],
    like: Annotated[str | None, Option(metavar="MODEL", help="Take shapes, activation and format from it.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting.")] = None,
    only: Annotated[str | None, Option(help=f"Run only these sweeps, and time nothing: {', '.join(SWEEPS)}.")] = None,
    replay: Annotated[Path | None, Option(help="Run only the call that an audit saved in this file.")] = None,
    json: Json = False,
) -> None:
    """Check and time an experts kernel, with no weights and no task."""
    if replay and only:
        raise BadInput("give --replay or --only, not both")
    names = (only or "").lower().replace(",", " ").split()
    with KernelCheck(name, like, settings.from_assignments(assignments or []), replay) as check:
        result = check.replay() if replay else check.sweep(names, timed=not names)
    print(result.model_dump_json() if json else render(result))
    raise typer.Exit(result.exit_status)
