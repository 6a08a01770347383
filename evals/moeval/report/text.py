"""A result as plain text, for terminals and assertion messages."""

from collections.abc import Iterator, Sequence

from moeval.references.evidence import Coverage
from moeval.runs import EngineReport, Run
from moeval.verdict.results import (
    Change,
    DriftFinding,
    Finding,
    Outcome,
    PairedFinding,
    Result,
    ScoreFinding,
    TaskResult,
)

_IDS_SHOWN, _CHANGES_SHOWN, _ANSWER_SHOWN = 5, 2, 200


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out so that they cannot drive a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def render(result: Result) -> str:
    lines = [f"{result.outcome}  {result.model}, {result.precision}{_engine(result.engine)}"]
    for name, task in result.tasks.items():
        lines += ["", *task_lines(name, task)]
    if result.engine and result.engine.not_exercised:
        lines += ["", f"not exercised: {', '.join(result.engine.not_exercised)}"]
    if result.next_commands:
        lines += ["", "next:", *(f"  {command}" for command in result.next_commands)]
    return "\n".join(map(printable, lines))


def render_run(run: Run) -> str:
    lines = [f"MEASURED  {run.model}, {run.precision}{_engine(run.engine)}"]
    for name, task in run.tasks.items():
        # What random weights score is noise, and must not be read as accuracy.
        score = "no score (random weights)" if run.provenance.weights == "random" else f"{task.score:.2f}"
        cut_off = sum(item.finish_reason == "length" for item in task.items)
        truncated = sum(item.truncated for item in task.items)
        remarks = _remarks({} if run.provenance.weights == "random" else task.metrics, cut_off, truncated)
        lines.append(f"{name}: {score} on {len(task.items)} items{remarks}")
    lines.append(f"{sum(task.tokens for task in run.tasks.values()):,} tokens in {run.seconds:.1f} s")
    return "\n".join(map(printable, lines))


def task_lines(name: str, task: TaskResult) -> Iterator[str]:
    heading = f"{name}: {task.outcome}"
    if task.measured is not None and task.interval:
        heading += (
            f", {task.measured:.2f} on {task.items} items (95%: {task.interval[0]:.1f} to {task.interval[1]:.1f})"
        )
    yield heading + _remarks(task.metrics, task.cut_off, task.truncated)
    if task.score and task.measured is not None:
        yield from score_lines(task.score, task.measured)
    if task.paired:
        yield from paired_lines(task.paired)
        by_item = len(task.changes) == task.items
        if by_item or task.outcome is Outcome.REGRESSION:
            lost = [change for change in task.changes if change.id in task.paired.lost and change.new_text]
            yield from _changes(task.changes if by_item else lost[:_CHANGES_SHOWN], whole=by_item)
    for finding in task.drift:
        yield from _drift(finding)
    if task.coverage:
        yield f"  probes   {coverage(task.coverage)}"
    if task.reference and task.outcome is not Outcome.PASS:
        yield f"  row      {task.reference}"
    yield from (f"  note     {note}" for note in task.notes)


def coverage(reached: Coverage) -> str:
    missed = [str(pair) for pair in reached.never_reached]
    text = f"reach {reached.total - len(missed)} of {reached.total} (layer, expert) pairs"
    return f"{text}; never {_some(missed)}" if missed else text


def _engine(engine: EngineReport | None) -> str:
    if engine is None:
        return ""
    backend = engine.settings.get("moe_backend")
    return f", {engine.name}{f' ({backend})' if backend else ''} on {engine.device}"


def _remarks(metrics: dict[str, float], cut_off: int, truncated: int) -> str:
    remarks = [f"{name} {value:.2f}" for name, value in metrics.items() if len(metrics) > 1]
    remarks += [f"{count} {what}" for count, what in ((cut_off, "cut off"), (truncated, "prompts truncated")) if count]
    return "".join(f"; {remark}" for remark in remarks)


def _row(label: str, finding: Finding) -> str:
    state = "FAIL" if finding.failed else "ok" if finding.could_fail else "blind"
    return f"  {label:<8} {state:<5} "


def _some(names: Sequence[str]) -> str:
    more = len(names) - _IDS_SHOWN
    return ", ".join(names[:_IDS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def score_lines(score: ScoreFinding, measured: float) -> Iterator[str]:
    yield _row("score", score) + (
        f"reference {score.reference:.2f}, measured {measured:.2f}, threshold {score.threshold:.2f}; "
        f"sees a drop of {score.smallest_drop:.1f}"
    )


def paired_lines(finding: PairedFinding) -> Iterator[str]:
    low, high = finding.interval
    sees = f"sees a drop of {finding.smallest_drop:.1f}" if finding.smallest_drop else "too few items for the test"
    yield _row("paired", finding) + (
        f"{len(finding.lost)} lost, {len(finding.gained)} gained: {finding.difference:+.2f} "
        f"({low:+.1f} to {high:+.1f}), p = {finding.p_value:.2g}; {sees}"
    )
    if finding.failed:
        yield f"    lost {_some(finding.lost)}"


def _changes(changes: Sequence[Change], *, whole: bool) -> Iterator[str]:
    for change in changes:
        yield f"    {change.id}: {change.old_score:g} -> {change.new_score:g}"
        for label, text in (("old", change.old_text), ("new", change.new_text)):
            if text is not None:
                yield f"      {label} {text if whole else text[-_ANSWER_SHOWN:]!r}"


def _drift(finding: DriftFinding) -> Iterator[str]:
    yield _row(finding.path, finding) + (
        f"drift {finding.ratio:.2f}× healthy, at least {finding.lower_bound:.2f}×, limit {finding.multiple:g}× "
        f"({finding.distance:.4f} against {finding.healthy:.4f} in {finding.scale}); sees {finding.smallest_ratio:.1f}×"
    )
    if not finding.failed:
        return
    if finding.among_items:
        yield "    only among the task's items: the probes alone, as --quick runs them, passed"
    if finding.tail_probes:
        count = len(finding.tail_probes)
        yield (
            f"    {count} of {finding.probes} probes are ruined: a token moved over {finding.tail_limit:.1f} nats, "
            "or all far more than healthy"
        )
    for moved in finding.worst:
        before, token, *pick = moved.text or ["", str(moved.tokens[-1])]
        instead = f", picked {pick[0]!r}" if pick else ""
        yield f"    {moved.probe}: {before!r} then {token!r}: {moved.reference:.2f} -> {moved.measured:.2f}{instead}"
