"""`moeval report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from moeval.report.terminal import printable
from moeval.util.collector import seldom_collecting
from moeval.util.errors import BadInput, suggestion
from moeval.util.files import require_writable, write_atomically


@seldom_collecting()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="What --moeval-out wrote: one night, or many.")],
    out: Annotated[Path | None, Option(help="Where to write the page. Default: DIR/report.html.")] = None,
    markdown: Annotated[Path | None, Option(help="Also write Markdown, for a pull request or job summary.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit 1 if a case failed, skipped or is missing.")] = False,
    answers_of: Annotated[str | None, Option(metavar="CASE", help="Show all of this case's changed answers.")] = None,
) -> None:
    """Write one HTML page for the last night in DIR, its shards merged, with each case's history."""
    from moeval.report import markdown as as_markdown
    from moeval.report import page, summary
    from moeval.report.overview import Overview
    from moeval.store.results import require_nights

    nights = require_nights(folder)
    out = out or folder / "report.html"
    for path in filter(None, (out, markdown)):
        require_writable(path)
    records = nights[-1].records()
    overview = Overview(nights, records)
    if answers_of and answers_of not in (known := [record.id for record in overview.records]):
        raise BadInput(f"{folder} has no case {answers_of!r}{suggestion(answers_of, known)}")
    unsaid = [gap for gap in overview.gaps if not any(gap in said for said in overview.problems)]
    problems = overview.problems + (unsaid if strict else [])
    write_atomically(out, page.render(nights, records, str(folder), answers_of).encode())
    if markdown is not None:
        write_atomically(markdown, as_markdown.render(nights, records).encode())
    rows = [line for _, line in summary.table(records)]
    rows += [
        f"{case.record.status}  {case.name}  {case.why_carried}, {case.age} old: {case.failure.words}"
        for case in overview.carried
        if case.failure
    ]
    tally = f"night {nights[-1].name}: {summary.tally(overview.records)}"
    for line in filter(None, [*rows, *problems, overview.carried_note, tally, f"wrote {out}"]):
        print(printable(line))
    raise typer.Exit(int(strict and (bool(problems) or bool(overview.groups))))
