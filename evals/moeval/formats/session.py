"""What a pytest session stores: a record for each case, and a manifest of what it was to run."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from moeval.formats.result import Outcome, Result
from moeval.util.schema import Frozen, Versioned, stored_as


class _Stored(Versioned):
    format: Literal[1] = 1


class Call(Frozen):
    """One call of `gate.check` that came to a result."""

    result: Result
    cache_key: Annotated[dict[str, str], stored_as("stamp")]  # digests of what the result depends on
    seconds: float
    reused: bool = False
    # What `refresh --from` needs. `run` names a file under the night's `runs` folder.
    run: str | None = Field(None, pattern=r"^[0-9a-f]+\.json\.gz$")
    references: str | None = None  # the folder, as seen from where pytest ran
    checkpoint_dtype: str
    extra_acc_spec: str | None = None
    probes: dict[str, str] = {}  # for each task, a digest of the probes that the run scored


class Summary(Frozen):
    """As much of a record as history needs."""

    status: Outcome
    failed: bool = False
    seconds: float
    scores: dict[str, float] = {}


class Record(_Stored):
    id: str
    status: Outcome
    failed: bool  # whether pytest failed the test
    cause: str = ""  # one line, where no result tells it
    log: str = ""
    seconds: float = 0.0
    calls: list[Call] = []
    changed: list[str] = []  # the parts of the cache key that kept a resumed case from reusing its result

    @property
    def judged(self) -> bool:
        verdict = any(call.result.outcome in (Outcome.PASS, Outcome.REGRESSION) for call in self.calls)
        return verdict and self.status in (Outcome.PASS, Outcome.REGRESSION, Outcome.MEASURED)

    def summary(self) -> Summary:
        tasks = [pair for call in self.calls for pair in call.result.tasks.items()]
        scores = {name: round(task.measured, 3) for name, task in tasks if task.measured is not None}
        return Summary(status=self.status, failed=self.failed, seconds=round(self.seconds, 2), scores=scores)


class Manifest(_Stored):
    night: str
    started: AwareDatetime
    commit: str | None
    shard: tuple[int, int] | None = None
    resumed: bool = False  # only then do its results replace the night's earlier ones
    cases: list[str] = []
    elsewhere: list[str] = []  # left to the other shards
    problems: list[str] = []  # what went wrong outside any case
    summaries: Annotated[dict[str, Summary] | None, stored_as("briefs")] = None  # None until the session ends
