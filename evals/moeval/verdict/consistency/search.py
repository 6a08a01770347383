"""Asks for a few probes under every condition, and then for more under the most suspect, within a budget."""

from collections.abc import Generator, Sequence

from moeval.formats.requests import Generate, Reply, Request, Tokens, length
from moeval.formats.run import Phase
from moeval.formats.serving import Conditions
from moeval.verdict.check import AskContext, Round
from moeval.verdict.consistency import conditions, differences, rules, traffic
from moeval.verdict.consistency.conditions import Risen, Test
from moeval.verdict.consistency.differences import Observed, Series
from moeval.verdict.consistency.texts import FILLER, OWN_PROBES, Text, Texts
from moeval.verdict.consistency.traffic import Read, Step

BUDGET = 120_000  # tokens; the first look is made whatever it costs
_FIRST_PROBES, _FIRST_TOKENS = 4, 2400  # fewer probes, where they would hold more tokens than this
_FIRST_FILLERS = 8192  # tokens; a condition that needs more for its probes starts with fewer
_MOST_PROBES = 64


class Search:
    def __init__(self, context: AskContext, spent: int = 0) -> None:
        self.context, self.texts = context, Texts(context)
        self.tests, self.left_out = conditions.tests_for(self.texts)
        self.row = context.reference.drift if context.reference and self.texts.of_row else None
        self.spent, self.cold = spent, True
        self._own = [self.texts.own(index) for index in range(OWN_PROBES)]
        self._continued = 0 if self.texts.decodes else OWN_PROBES
        self._plain: dict[tuple[str, Phase], Reply] = {}
        self._asked: dict[Test, int] = {}
        self._series: dict[Test, Series] = {}

    def run(self) -> Generator[Round, list[Reply], Observed]:
        # Before any other traffic can leave its mark, or fill the cache of an engine that cannot be made cold.
        probes = yield from self._ready(self.tests[-1], self._first_count(self.tests[-1]))
        for phase in self.context.capabilities.phases[::-1]:
            yield from self._plainly(probes, phase)
        for test in self.tests:
            spent = self.spent
            yield from self._look(test, self._first_count(test))
            if test.traffic is traffic.overflowing_steps:  # two whole steps would leave too little for long probes
                self.spent = spent
        while following := self._next():
            yield from self._look(*following)
        return Observed(
            probes=self.row.digest if self.row else None,
            batch_invariant=self.context.batch_invariant,
            cold=self.cold,
            series=list(self._series.values()),
            left_out=self.left_out,
        )

    def _pool(self, test: Test) -> list[Text]:
        """The row's probes, if enough of them suit the test."""
        suited = [p for p in self.texts.of_row if len(p.prompt) > test.prompts_over]
        return suited[:_MOST_PROBES] if len(suited) >= rules.OUTLIERS else self._own

    def _first_count(self, test: Test) -> int:
        pool = self._pool(test)
        count = min(_FIRST_PROBES, len(pool), max(1, _FIRST_FILLERS // (test.fillers or 1)))
        while count > 1 and sum(probe.length for probe in pool[:count]) > _FIRST_TOKENS:
            count //= 2
        shows_equal_phases = test.condition == "decode" and self.context.batch_invariant
        return max(count, rules.OUTLIERS) if shows_equal_phases else count

    def _next(self) -> tuple[Test, int] | None:
        """What would explain a failure comes first, so that it is named rightly; then the most suspect."""
        judged = rules.verdicts(list(self._series.values()), self.context.batch_invariant)
        verdicts = dict(zip(self._series, judged, strict=True))
        failed = {test.condition: self._asked[test] for test, verdict in verdicts.items() if verdict.failed}
        suspect = {test.condition for test, verdict in verdicts.items() if verdict.suspicion > 1}
        wanted = {}
        for test, verdict in verdicts.items():
            explainers = set(conditions.explainers(test.condition))
            behind = verdict.unequal and any(
                test.condition in conditions.explainers(c) and self._asked[test] < n for c, n in failed.items()
            )
            if test.condition not in failed and not explainers & failed.keys() and (verdict.suspicion > 1 or behind):
                wanted[test] = (verdict.suspicion > 1, not explainers & suspect, verdict.suspicion)
        for test in sorted(wanted, key=wanted.__getitem__, reverse=True):
            asked = self._asked[test]
            for count in range(min(2 * asked, len(self._pool(test))), asked + asked // 4, -1):
                if self.spent + self._cost(test, count) <= BUDGET:
                    return test, count
        return None

    def _cost(self, test: Test, count: int) -> int:
        probes = self._further(test, count)
        steps = test.traffic(self.texts, probes, test.phase == "decode")
        plain = sum(probe.length for probe in probes if (probe.id, test.against) not in self._plain)
        continuing = sum(probe.length for probe in self._uncontinued(test, count))
        return plain + continuing + sum(length(_request(each)) for step in steps for each in step.asked)

    def _further(self, test: Test, count: int) -> list[Text]:
        probes = self._pool(test)[self._asked.get(test, 0) : count]
        if test.condition in ("decode", "cached_answer") and self._pool(test) is self._own and self.texts.decodes:
            # A server stays in decode only while it chooses the probe's tokens. If its decode is far off,
            # it does that only after the very prompt from which it generated them.
            probes = [p._replace(id=f"{p.id} as generated", prompt=_continued_from(p)) for p in probes]
        if test.condition == "cached_answer":
            return [traffic.short_of_an_edge(self.texts, probe) for probe in probes]
        placed = enumerate(probes, self._asked.get(test, 0))
        if test.condition == "long_prompt":
            # In the plain run the prompt ends just short of a step's end, and under the condition it crosses it.
            room = conditions.long_step(self.texts) - 2
            return [self.texts.at_length(probe, room, index)._replace(long=True) for index, probe in placed]
        if fit := test.lengths:
            return [self.texts.at_length(p, min(max(len(p.prompt), fit[0]), fit[-1]), index) for index, p in placed]
        return probes

    def _look(self, test: Test, count: int) -> Generator[Round, list[Reply], None]:
        probes = yield from self._ready(test, count)
        self._asked[test] = count
        if not (steps := test.traffic(self.texts, probes, test.phase == "decode")):
            self.left_out[test.condition] = "the cache cannot be capped, and is not known to be small"
            return
        yield from self._plainly(probes, test.against)
        risen: Risen = {}
        if test.against != test.phase:
            yield from self._plainly(probes, test.phase)
            replies = [
                (read, self._plain[read.text.id, test.phase])
                for step in steps
                for read in step.asked
                if isinstance(read, Read)
            ]
        else:
            replies, risen = yield from self._send(steps)
        assumed, trials = differences.assumed_floors(self.context.precision), []
        for (probe, request), reply in replies:
            floors = differences.row_floors(probe, self.row, assumed) if self.row else assumed
            witness = self._plain.get((probe.id, "prefill")) if test.against == "decode" else None
            plain, start = self._plain[probe.id, test.against], len(request.prompt) - len(probe.prompt)
            same = not start and test.against == test.phase
            trials.append(differences.compare(probe, reply, plain, floors, start, witness, same_request=same))
        before = self._series.get(test)
        confirmed = test.confirmed_by is None or test.confirmed_by(risen) or bool(before and before.confirmed)
        if kept := [*(before.trials if before else ()), *differences.one_a_probe(filter(None, trials))]:
            self._series[test] = Series(condition=test.condition, phase=test.phase, confirmed=confirmed, trials=kept)
        else:
            self.left_out[test.condition] = "the engine revealed none of the probes' log-probabilities there"

    def _uncontinued(self, test: Test, count: int) -> list[Text]:
        return self._own[self._continued : count] if self._pool(test) is self._own else []

    def _ready(self, test: Test, count: int) -> Generator[Round, list[Reply], list[Text]]:
        """The test's further probes."""
        if probes := self._uncontinued(test, count):
            asked = [(p.id, Generate(_continued_from(p), len(p.tokens), ignore_eos=True)) for p in probes]
            self.spent += sum(length(request) for _, request in asked)
            replies = yield Round(asked, conditions=Conditions())
            continued = [probe._replace(tokens=tuple(r.tokens)) for probe, r in zip(probes, replies, strict=True)]
            self._own[self._continued : count], self._continued = continued, count
        return self._further(test, count)

    def _plainly(self, probes: Sequence[Text], phase: Phase) -> Generator[Round, list[Reply], None]:
        if missing := [probe for probe in probes if (probe.id, phase) not in self._plain]:
            replies, risen = yield from self._send(traffic.alone(self.texts, missing, phase == "decode"))
            self._plain |= {(read.text.id, phase): reply for read, reply in replies}
            self.cold &= missing[0].long or conditions.was_cold(risen)

    def _send(self, steps: Sequence[Step]) -> Generator[Round, list[Reply], tuple[list[tuple[Read, Reply]], Risen]]:
        before, read = self.context.counters(), []
        for step in steps:
            labelled = [(each.text.id if isinstance(each, Read) else FILLER, _request(each)) for each in step.asked]
            self.spent += sum(length(request) for _, request in labelled)
            replies = yield Round(labelled, conditions=step.conditions)
            read += [(each, r) for each, r in zip(step.asked, replies, strict=True) if isinstance(each, Read)]
        after = self.context.counters()
        return read, {name: after[name] - before[name] for name in after.keys() & before.keys()}


def _continued_from(probe: Text) -> Tokens:
    """Its prompt less one token, which keeps the prompt itself out of any cache."""
    return probe.prompt[:1] + probe.prompt[2:]


def _request(asked: Read | Request) -> Request:
    return asked.request if isinstance(asked, Read) else asked
