"""`moeval run` and `moeval check`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from moeval.case import Case
from moeval.cli.options import Json, takes_case
from moeval.errors import BadInput
from moeval.files import require_writable, write_atomically
from moeval.report import text
from moeval.report.progress import bars


@takes_case()
def run(
    case: Case,
    out: Annotated[Path | None, typer.Option(help="Where to write the run file.")] = None,
    json: Json = False,
) -> None:
    """Measure a model, with no verdict."""
    if out is not None:
        require_writable(out)
    from moeval import gate

    with bars() as progress:
        measured = gate.run(case, progress)
    print(measured.model_dump_json() if json else text.render_run(measured))
    if out is not None:
        write_atomically(out, measured.model_dump_json().encode())


@takes_case()
def check(
    case: Case,
    quick: Annotated[bool, typer.Option("--quick", help="Run the drift check alone.")] = False,
    checks: Annotated[str | None, typer.Option(help="The checks to run. Default: score,paired,drift.")] = None,
    json: Json = False,
) -> None:
    """Measure a model, and judge it against its references."""
    if quick and checks is not None:
        raise BadInput("give --quick or --checks, not both")
    if quick or checks is not None:
        names: Any = ["drift"] if checks is None else checks.lower().replace(",", " ").split()
        case = replace(case, checks=tuple(names))
    from moeval import gate

    with bars() as progress:
        result = gate.check(case, progress)
    print(result.model_dump_json() if json else text.render(result))
    raise typer.Exit(result.exit_status)
