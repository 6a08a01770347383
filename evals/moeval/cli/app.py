"""The `moeval` command."""

import sys
import traceback

import typer

from moeval.cli import check, refresh
from moeval.errors import MoevalError
from moeval.report.text import printable

app = typer.Typer(
    help="Accuracy gates for fused Mixture-of-Experts inference.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (check.run, check.check, refresh.refresh):
    app.command()(command)


def main() -> None:
    try:
        app()
    except MoevalError as error:
        print(f"moeval: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception:
        # Python's own status for a crash is 1, which here means a regression.
        traceback.print_exc()
        sys.exit(MoevalError.exit_status)
