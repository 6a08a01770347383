"""`moeval compare`."""

from pathlib import Path
from typing import Annotated

import typer

from moeval.cli.options import Json


def compare(
    a: Annotated[Path, typer.Argument(help="The baseline: a run file, or lm-eval's --log_samples file or folder.")],
    b: Annotated[Path, typer.Argument(help="The candidate, in any of the same forms.")],
    metric: Annotated[str | None, typer.Option(help="METRIC or METRIC,FILTER. Default: each task's first.")] = None,
    common: Annotated[bool, typer.Option("--common", help="Leave out items that only one side holds.")] = False,
    json: Json = False,
) -> None:
    """Judge B's answers against A's, item by item."""
    from moeval.diagnose.compare import pairing, sides
    from moeval.report.comparison import render

    comparison = pairing.compare(sides.read_side(a, metric), sides.read_side(b, metric), common=common)
    print(comparison.model_dump_json() if json else render(comparison))
    raise typer.Exit(comparison.exit_status)
