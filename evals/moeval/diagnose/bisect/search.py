"""`moeval bisect`: confirms both ends, and lets `git bisect` choose the commits between them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from moeval.diagnose.bisect.arguments import Arguments
from moeval.diagnose.bisect.failure import Failure, narrowed
from moeval.diagnose.bisect.repository import Commit, Repository, worktree_of
from moeval.diagnose.bisect.steps import Step, Steps
from moeval.formats.causes import Cause
from moeval.formats.result import Result
from moeval.gate.case import DEFAULT_REFERENCES
from moeval.util.errors import BadInput, EngineError
from moeval.util.schema import Frozen, Versioned


class Tried(Frozen):
    commit: Commit
    verdict: Literal["good", "bad", "skip"]
    reason: str = ""


class Bisection(Versioned):
    format: Literal[1] = 1
    check: str | None  # the one that fails, or None for a NaN
    first_bad: Commit | None  # None if skipped commits leave several candidates
    candidates: list[Commit]  # oldest first; the last is bad, and any others were skipped
    result: Result | None  # at the last of them
    causes: list[Cause]
    steps: list[Tried]


def bisect(
    good: str, bad: str, arguments: Arguments, build: str | None, minutes: float, tell: Callable[[Tried], object]
) -> Bisection:
    repository = Repository(Path.cwd())
    ends = repository.commit(good), repository.commit(bad)
    if not repository.between([ends[0].id], ends[1].id):
        raise BadInput(f"{bad} holds no commit that {good} lacks; give the good commit first, and then a later one")
    with (
        tempfile.TemporaryDirectory(prefix="moeval-bisect-", ignore_cleanup_errors=True) as name,
        worktree_of(repository, (scratch := Path(name).resolve()) / "moeval-bisect", ends[1].id) as worktree,
    ):
        copy, given = scratch / "references", str(arguments.options.get("--references") or DEFAULT_REFERENCES)
        steps = Steps(worktree, scratch, build, minutes, spelt={str(copy): given})
        return _Search(repository, steps, tell).run(*ends, arguments.pinned(copy))


class _Search:
    def __init__(self, repository: Repository, steps: Steps, tell: Callable[[Tried], object]) -> None:
        self._repository, self._steps, self._tell = repository, steps, tell
        self._tried: dict[str, Tried] = {}

    def run(self, good: Commit, bad: Commit, arguments: Arguments) -> Bisection:
        failure, at_bad = self._confirm_bad(bad, arguments)
        self._confirm_good(good, failure)
        worktree, goods = self._steps.worktree, [good.id]
        worktree.start(good.id, bad.id)
        while set(suspects := self._repository.between(goods, bad.id)) - self._tried.keys():
            if (chosen := worktree.next()) in self._tried:
                raise BadInput(f"git bisect cannot go on from {self._tried[chosen].commit}")
            commit = self._repository.commit(chosen)
            tried, step = self._try(commit, failure)
            if tried.verdict == "bad" and commit.id not in suspects:
                raise BadInput(f"{commit} fails, where the two ends part: the good one holds a fix, and no bad commit")
            if tried.verdict == "bad":
                bad, at_bad = commit, step
            goods += [commit.id] * (tried.verdict == "good")
            worktree.mark(commit.id, tried.verdict)
        return Bisection(
            check=failure.check,
            first_bad=bad if suspects == [bad.id] else None,
            candidates=[self._tried[suspect].commit for suspect in suspects],
            result=at_bad.result and at_bad.result.model_copy(update={"next_commands": []}),  # they name the worktree
            causes=at_bad.result.causes if at_bad.result else [],
            steps=list(self._tried.values()),
        )

    def _confirm_bad(self, bad: Commit, arguments: Arguments) -> tuple[Failure, Step]:
        with self._steps.built(bad.id) as unbuilt:
            step = Step(None, unbuilt) if unbuilt else self._steps.check(arguments)
            if (found := narrowed(arguments, step, self._steps.check)) is None:
                verdict, reason = Failure(None, arguments).judge(step)
                if verdict == "good":
                    raise BadInput(f"the bad commit, {bad}, does not fail: there is nothing to find")
                raise _error_of(step)(f"the bad commit, {bad}, cannot be judged: {reason}")
        self._note(Tried(commit=bad, verdict="bad", reason=found[0].judge(found[1])[1]))
        return found

    def _confirm_good(self, good: Commit, failure: Failure) -> None:
        tried, step = self._try(good, failure)
        if tried.verdict == "bad":
            raise BadInput(
                f"the good commit, {good}, fails too; choose an earlier one, or give --build if the code that fails "
                "is compiled, installed or served apart from the checkout"
            )
        if tried.verdict == "skip":
            raise _error_of(step)(f"the good commit, {good}, cannot be judged: {tried.reason}")

    def _try(self, commit: Commit, failure: Failure) -> tuple[Tried, Step]:
        with self._steps.built(commit.id) as unbuilt:
            step = Step(None, unbuilt) if unbuilt else self._steps.check(failure.arguments)
        verdict, reason = failure.judge(step)
        return self._note(Tried(commit=commit, verdict=verdict, reason=reason)), step

    def _note(self, tried: Tried) -> Tried:
        self._tried[tried.commit.id] = tried
        self._tell(tried)
        return tried


def _error_of(step: Step) -> type[BadInput | EngineError]:
    return BadInput if step.status == BadInput.exit_status else EngineError
