"""A running server in place of stored rows: its answers and probes are recorded in memory, for one case."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.server.spec import Server
from moeval.formats.evidence import Evidence, NoiseFloor, Probes, Reference, to_columns
from moeval.formats.result import Outcome
from moeval.formats.row import Origin, Row
from moeval.formats.run import Run
from moeval.gate.case import Case
from moeval.gate.driving import measure
from moeval.gate.planning import TaskPlan, build_questions, choose_items, plan
from moeval.refresh import probes, self_recorded
from moeval.tasks.loaded import LoadedTask
from moeval.util.errors import BadInput, EngineError
from moeval.util.progress import Progress
from moeval.verdict import registry, selection
from moeval.verdict.consistency.differences import OUTLIER_MULTIPLE, assumed_floors
from moeval.verdict.judge import judge

BOTH_SIDES = math.sqrt(2)  # a floor is one engine's distance from exact, and two engines' errors are independent
_MULTIPLE = Origin.model_fields["drift_multiple"].default


@dataclass(frozen=True)
class BaselineServer:
    url: str
    noise_floor: float | None = None

    def references(
        self,
        case: Case,
        checkpoint: Checkpoint,
        tasks: Sequence[LoadedTask],
        rows: Mapping[str, Reference | None],
        progress: Progress,
    ) -> dict[str, Reference | None]:
        if case.engine.settings.get("url"):
            with case.engine.open(checkpoint, strict=True):
                pass  # a mistyped URL is named before the baseline's long run
        kept = {key: value for key, value in case.engine.settings.items() if key not in ("command", "log")}
        old = replace(case, engine=Server(**kept | {"url": self.url}), baseline=None, fail_fast=False)

        def told(label: str, done: int, total: int) -> None:
            progress(f"baseline: {label}", done, total)

        try:
            run = _consistent_run(old, checkpoint, tasks[0], rows[tasks[0].name], told)
            if not case.quick:
                plans = [TaskPlan(task, build_questions(task, choose_items(task, None), told)) for task in tasks]
                run = measure(old, checkpoint, plans, told, strict=True)
            drifts = {task.name: self._probes(old, checkpoint, task, rows[task.name], told) for task in tasks}
        except EngineError as error:
            raise EngineError(f"the baseline at {self.url}: {error}") from None
        itself = ["the baseline is the server under test"] * (old.engine.settings == case.engine.settings)
        return {task.name: self._reference(task, run, *drifts[task.name], itself) for task in tasks}

    def _probes(
        self, old: Case, checkpoint: Checkpoint, task: LoadedTask, row: Reference | None, progress: Progress
    ) -> tuple[Probes | None, list[str]]:
        """With a note on where their noise floor is from."""
        if not any(check.name == "drift" for check in selection.candidates(old.checks)):
            return None, []
        before = _as_a_server_sees(row.drift) if row and row.drift and self.noise_floor is None else None
        given = None if before else self.noise_floor or 0
        made = self_recorded.record(checkpoint, old.engine, task, probes.LEAST_PROBES, before, given, progress)
        if made is None:
            raise BadInput(f"{task.name} has too few items for probes; leave drift out with --checks score,paired")
        if before or self.noise_floor is not None:
            source = f"that of {row.location}" if row and before else "the one given"
            return made.widened(BOTH_SIDES), [f"the noise floor is {source}, times √2 for the two servers' noise"]
        note = (
            "with no noise floor from a row or from --noise-floor, "
            "drift fails only on what rounding cannot explain in any model"
        )
        return _beyond_rounding(made, old, checkpoint), [note]

    def _reference(
        self, task: LoadedTask, run: Run, drift: Probes | None, notes: list[str], more_notes: list[str]
    ) -> Reference:
        items, location = run.tasks[task.name].items if task.name in run.tasks else [], f"the baseline at {self.url}"
        origin = Origin(format=1, source="self-recorded", protocol=task.protocol, evidence="none", sha256="none")
        evidence = None
        if items or drift:
            evidence = Evidence(engine=run.engine, provenance=run.provenance, items=to_columns(items), drift=drift)
        row = Row(accuracy=evidence.score if evidence else 0, num_samples=len(items) or None, moeval=origin)
        answers = {item.id: item.text for item in items if item.text is not None}
        said = f"it is judged against {location}, which agrees with itself; a fault that both share is not seen"
        return Reference(row, location, evidence, answers, (said, *notes, *more_notes), stored=False)


def _consistent_run(old: Case, checkpoint: Checkpoint, task: LoadedTask, row: Reference | None, told: Progress) -> Run:
    case = replace(old, checks=("consistency",))
    run = measure(case, checkpoint, [plan(case, task, row, told)], told, strict=True)
    result = judge(run.tasks[task.name], row, checks=case.checks, accept=case.accept)
    if result.outcome not in (Outcome.PASS, Outcome.MEASURED):
        failed = [s.text for s in registry.statements(result) if s.finding and s.finding.failed]
        why = [cause.text for cause in result.causes] or failed or result.notes
        raise EngineError(f"it fails the consistency check, so nothing can be judged against it: {'; '.join(why)}")
    return run


def _as_a_server_sees(row: Probes) -> Probes:
    """A server rounds its logits, and may quantise otherwise than the reference did."""
    made = [p.model_copy(update=dict(p.other_recipe or {}) | {"float32_floor": None}) for p in row.probes]
    p99 = row.quantised.other_recipe_p99 if row.quantised else row.floor_p99
    return row.model_copy(update={"probes": made, "floor_p99": p99})


def _beyond_rounding(made: Probes, old: Case, checkpoint: Checkpoint) -> Probes:
    """Floors that put drift's limits where the consistency check has its own, when it has no row."""
    assumed, scale = assumed_floors(old.engine.precision(checkpoint)), OUTLIER_MULTIPLE / _MULTIPLE
    floor = NoiseFloor(floor_logprob=scale * assumed.logprob, floor_top_k=scale * assumed.top_k)
    floored = [probe.model_copy(update=dict(floor)) for probe in made.probes]
    return made.model_copy(update={"probes": floored, "floor_p99": assumed.p99})
