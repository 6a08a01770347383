"""A night as Markdown, for a pull request or a job summary. Whatever we did not write goes inside code marks."""

import re
from collections.abc import Sequence

from moeval.formats.result import Outcome
from moeval.formats.session import Record
from moeval.report import summary, terminal
from moeval.report.history import onset
from moeval.store.results import Night

# These keep it under GitHub's 65,536 characters for a comment.
_ROWS, _CELL, _DETAILS, _DETAIL = 40, 300, 6, 3000


def render(nights: Sequence[Night], records: Sequence[Record]) -> str:
    night = nights[-1]
    records = summary.pressing_first(records)
    lines = [f"## moeval: {summary.tally(records)}", ""]
    lines += [", ".join([f"Night {_code(night.name)}", *(f"commit {_code(c)}" for c in night.commits)]), ""]
    if problems := night.problems():
        lines += [*(f"- **Problem:** {_code(problem)}" for problem in problems[:_ROWS]), ""]
    if records:
        lines += ["| verdict | case | detail | first bad commit |", "|---|---|---|---|"]
    for record in records[:_ROWS]:
        began = onset(record.id, nights)
        verdict = f"**{record.status}**" if record.failed else record.status
        cells = [_code(record.id), _code(summary.detail(record)), _code(began.first_bad or "") if began else ""]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in [verdict, *cells]) + " |")
    if rest := records[_ROWS:]:
        lines += ["", f"Not listed: {summary.tally(rest)}."]
    for record in [r for r in records if r.failed and r.status is not Outcome.NOT_RUN][:_DETAILS]:
        lines += ["", f"### {record.status} {_code(record.id)}", "", _block(_account(record))]
    return "\n".join(lines) + "\n"


def _account(record: Record) -> str:
    failures = [terminal.render(call.result)[:_DETAIL] for call in record.calls if call.result.exit_status]
    return "\n".join(failures[:1] or [record.cause[:_CELL], record.log[-_DETAIL:]])


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: str) -> str:
    content = terminal.printable(content)[:_CELL]
    return f"{_fence(content, 1)} {content} {_fence(content, 1)}" if content else ""


def _block(content: str) -> str:
    return "\n".join([f"{_fence(content, 3)}text", *map(terminal.printable, content.splitlines()), _fence(content, 3)])
