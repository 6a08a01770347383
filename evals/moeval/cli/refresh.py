"""`moeval refresh`."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from moeval.case import Case
from moeval.cli.options import takes_case
from moeval.report import text
from moeval.report.progress import bars

if TYPE_CHECKING:
    from moeval.references.refresh import Refreshed


@takes_case(default_engine="transformers")
def refresh(
    case: Case,
    reason: Annotated[str | None, typer.Option(help="Why a result that fails the old row may replace it.")] = None,
    probes: Annotated[int | None, typer.Option(min=32, help="Drift probes a task. Default: as before, or 32.")] = None,
    healthy_distance: Annotated[
        float | None, typer.Option(min=0, help="In nats, for a row recorded by another engine than transformers.")
    ] = None,
) -> None:
    """Record references."""
    from moeval.references import refresh as recording

    with bars() as progress:
        rows = recording.refresh(case, recording.Options(reason, probes, healthy_distance), progress)
    print("\n\n".join("\n".join(map(text.printable, _lines(row))) for row in rows))
    raise typer.Exit(1 if any(row.file is None for row in rows) else 0)


def _lines(row: "Refreshed") -> Iterator[str]:
    new = row.against_old.measured
    if row.old_accuracy is None:
        yield f"{row.task}: new row, {new:.2f} on {row.against_old.items} items"
    else:
        yield from text.task_lines(row.task, row.against_old)
        yield f"  old {row.old_accuracy:.2f}, new {new:.2f}"
    if row.file is None:
        yield "  not recorded: it fails against the old row. If that is intended, say why with --reason"
        return
    if drift := row.drift:
        healthy = fmean(probe.healthy for probe in drift.probes)
        yield f"  {len(drift.probes)} probes in {drift.dtype}, healthy distance {healthy:.4f} nats"
        if drift.coverage:
            yield f"  they {text.coverage(drift.coverage)}"
            if drift.dtype != "float32":
                yield "  float32 does not fit on this machine"
    else:
        yield "  no drift probes: they need 32 items, and a healthy distance from transformers or --healthy-distance"
    yield f"  recorded in {row.file}"
