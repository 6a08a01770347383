"""`moeval run` and `moeval check`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from moeval.cli.options import Json, takes_case
from moeval.gate.case import Case
from moeval.report import terminal
from moeval.util.errors import BadInput
from moeval.util.files import require_writable, write_atomically
from moeval.util.progress import bars
from moeval.verdict import registry, selection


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
    print(measured.model_dump_json() if json else terminal.render_run(measured))
    if out is not None:
        write_atomically(out, measured.model_dump_json().encode())


@takes_case()
def check(
    case: Case,
    quick: Annotated[bool, typer.Option("--quick", help="Run the default checks that need no task items.")] = False,
    checks: Annotated[
        str | None, typer.Option(help=f"The checks to run, of {', '.join([*registry.names(), *selection.GROUPS])}.")
    ] = None,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="End the case at its first failed check.")] = False,
    json: Json = False,
) -> None:
    """Measure a model, and judge it against its references."""
    if quick and checks is not None:
        raise BadInput("give --quick or --checks, not both")
    if quick or checks is not None:
        names = [selection.QUICK] if checks is None else checks.lower().replace(",", " ").split()
        case = replace(case, checks=tuple(names))
    from moeval import gate

    with bars() as progress:
        result = gate.check(replace(case, fail_fast=fail_fast), progress)
    print(result.model_dump_json() if json else terminal.render(result))
    raise typer.Exit(result.exit_status)
