"""Samples under each condition until there is enough to judge, and says what was found."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from statistics import fmean

from moeval.formats.causes import Cause
from moeval.formats.requests import Generate, Reply
from moeval.formats.run import UNKNOWN
from moeval.formats.top_k import UNIDENTIFIED
from moeval.verdict.answers import LISTED, Answer, Position, Report, answered
from moeval.verdict.check import AskContext, Round
from moeval.verdict.decoding import conditions, prompts, twins
from moeval.verdict.decoding.conditions import Condition
from moeval.verdict.decoding.draws import Draws, Rule, tabulate
from moeval.verdict.decoding.evidence import Deviation, Weighed, weigh
from moeval.verdict.decoding.greedy import TOLERANCE, gap_to_best

TOKENS = 48  # in an answer
_FIRST_ANSWERS, _MOST_ANSWERS = 40, 320  # for a condition
BUDGET = 100_000  # tokens, prompts included; the first round is asked for whatever it costs
_GROWTH = 3  # a round asks for at most this many times the answers so far
_ENOUGH_INFORMATION = 2900  # to catch a temperature 20% off 99 times in 100
_ENOUGH_DROPPABLE = 30
_MOST_UNNAMED = 0.02
_ENOUGH_UNDER_A_LIMIT = 400  # information, to catch a temperature of 1.5 that is ignored
_EQUAL_DRAWS = "requests that differ only in their seeds get equal draws"
_EFFECTS = {
    "best": ("greedy_bias", "the likeliest token is chosen too often, as when drafts are verified greedily"),
    "first best": ("greedy_bias", "an answer's first token is the likeliest too often, as if prefill were greedy"),
    "last": ("truncation", "the least likely token that should be kept is chosen too seldom"),
    "tail": ("truncation", "unlikely tokens are chosen too seldom, as under a top-p or min-p that was not asked for"),
    "unlisted": (
        "truncation",
        "tokens outside the list are chosen too seldom, as under a top-k that was not asked for",
    ),
    "repeated": ("repetition_penalty", "tokens that occurred before are not chosen at their own rate"),
}


class Sampled:
    def __init__(self, context: AskContext, greedy: Sequence[Answer]) -> None:
        forks = prompts.forks(greedy, context.checkpoint.tokenizer)
        self.prompts = {label: fork.context for label, fork in forks.items()}
        self.firsts = {label: fork.top for label, fork in forks.items()}
        self.conditions, self.notes = conditions.stated(), list[str]()
        if context.capabilities.has_sampling_defaults:
            if isinstance(found := conditions.unset(context.checkpoint.generation_config), str):
                self.notes.append(f"the server's defaults were not checked: {found}")
            else:
                self.conditions.append(found)
        self.weighed: dict[Condition, Weighed] = {}
        self._worth = {condition: defaultdict[str, list[float]](list) for condition in self.conditions}
        self.after_temperature, self._takes_seeds = False, not context.capabilities.has_front_end
        tokenizer, ends = context.checkpoint.tokenizer, context.checkpoint.end_tokens
        # Servers leave end tokens and parts of characters out of their replies.
        self._may_be_dropped = functools.cache(
            lambda token: token in ends or "\N{REPLACEMENT CHARACTER}" in tokenizer.decode([token])
        )

    @property
    def answers(self) -> list[Answer]:
        return [answer for condition in self.conditions for answer in condition.answers]

    def run(self) -> Generator[Round, list[Reply], Report]:
        """The conditions share each round, so that a setting which reaches a neighbour shows too."""
        if not self.prompts:
            return Report(notes=["sampling was not checked: the engine listed no tokens"])
        seeds, unfinished = itertools.count(), self.conditions
        while unfinished:
            turns = [[(c, label) for label in self._next_prompts(c)] for c in unfinished]
            asked = [each for turn in itertools.zip_longest(*turns) for each in turn if each]
            if self.weighed and not (asked := self._affordable(asked)):
                break
            answers = yield from answered(
                (
                    label,
                    Generate(self.prompts[label], TOKENS, sampling=replace(c.sampling, seed=next(seeds)), top=LISTED),
                )
                for c, label in asked
            )
            for (condition, _), answer in zip(asked, answers, strict=True):
                condition.answers.append(answer)
                self._worth[condition][answer.label].append(prompts.telling(answer.reply.top).sum())
            if not self.weighed and (why := self._obstacle()):
                return Report(notes=[f"sampling was not checked: {why}"])
            if share := twins.share_of_equal_draws(condition.answers for condition in self.conditions):
                return self._equal_draws(share)
            self.weighed |= {condition: self._weigh(condition) for condition in unfinished}
            # A server's own defaults may be accepted, so they do not end the test of its sampler.
            if any(each.deviation and not condition.sampling.unset for condition, each in self.weighed.items()):
                break
            unfinished = [c for c in unfinished if not self.weighed[c].deviation and self._answers_wanted(c)]
        return Report.joined([*map(self._report, self.conditions), Report(notes=self.notes)])

    def _next_prompts(self, condition: Condition) -> list[str]:
        """All the prompts at first, and then the quarter whose answers told the most."""
        if not (worth := self._worth[condition]):
            return list(itertools.islice(itertools.cycle(self.prompts), _FIRST_ANSWERS))
        richest = sorted(worth, key=lambda label: -fmean(worth[label]))[: -(-len(worth) // 4)]
        return list(itertools.islice(itertools.cycle(richest), self._answers_wanted(condition)))

    def _affordable(self, asked: list[tuple[Condition, str]]) -> list[tuple[Condition, str]]:
        spent = sum(len(request.prompt) + len(reply.tokens) for _, request, reply in self.answers)
        totals = itertools.accumulate(len(self.prompts[label]) + TOKENS for _, label in asked)
        return asked[: sum(spent + total <= BUDGET for total in totals)]

    def _obstacle(self) -> str | None:
        """Also finds whether the engine's lists come before temperature or after."""
        tempered, positions = self.conditions[0], [p for answer in self.answers for p in answer.positions()]
        if not positions:
            return next((a.reply.declined for a in self.answers if a.reply.declined), "the engine listed no tokens")
        if sum(not _named(position) for position in positions) > _MOST_UNNAMED * len(positions):
            return "the engine's lists name tokens by their text, which several share"
        if (slope := tempered.slope(self.firsts)) is None:
            return "its lists do not show whether they come before temperature or after"
        self.after_temperature = slope > tempered.sampling.temperature**-0.5
        return None

    def _equal_draws(self, share: float) -> Report:
        """A server is sent no seeds, and may have been started with one. Other engines are given one a request."""
        if not self._takes_seeds:
            why = "equal requests get equal draws, as from a server with a fixed seed; `repeats` would be equal too"
            return Report(notes=[f"sampling was not checked: {why}"])
        cause = Cause(kind="equal_draws", text=_EQUAL_DRAWS, size=share)
        return Report.of("sampling", f"{share:.0%} of equal requests got equal answers", [cause], [], could_fail=True)

    def table(self, condition: Condition) -> tuple[Draws, Rule, bool]:
        """Its draws, the rule that they should follow, and whether the engine left no position out."""
        positions = [position for answer in condition.answers for position in answer.positions() if _named(position)]
        whole = len(positions) == sum(len(answer.reply.tokens) for answer in condition.answers)
        whole &= not any(answer.reply.declined for answer in condition.answers)
        return tabulate(positions, self._may_be_dropped), condition.rule(self.firsts, self.after_temperature), whole

    def _weigh(self, condition: Condition) -> Weighed:
        positions = (position for answer in condition.answers for position in answer.positions() if _named(position))
        if condition.may_be_greedy and all(gap_to_best(position) <= TOLERANCE for position in positions):
            return Weighed(0, 0, 0, None)
        draws, rule, whole = self.table(condition)
        weighed = weigh(draws, rule, whole=whole)
        if rule.top_p > condition.sampling.top_p and (share := condition.share_beyond_top_p(self.firsts)):
            return weighed._replace(deviation=Deviation("dropped", share, math.inf))
        return weighed

    def _answers_wanted(self, condition: Condition) -> int:
        """As many more as should be enough, since every round takes an answer's length in steps."""
        asked, weighed, count = condition.sampling, self.weighed[condition], len(condition.answers)
        by_temperature = asked.unset or asked.temperature != 1
        enough = _ENOUGH_UNDER_A_LIMIT if asked.top_k and not asked.unset else _ENOUGH_INFORMATION
        share = weighed.information / enough if by_temperature else weighed.droppable / _ENOUGH_DROPPABLE
        if not 0 < share < 1:
            return 0
        wanted = max(round(count * min(1 / share - 1, _GROWTH)), _FIRST_ANSWERS)
        return min(wanted, _MOST_ANSWERS - count)

    def _report(self, condition: Condition) -> Report:
        asked, weighed = condition.sampling, self.weighed[condition]
        label, error = "defaults" if asked.unset else "sampling", weighed.smallest_temperature_error
        tokens = sum(len(answer.reply.tokens) for answer in condition.answers)
        if not tokens:
            why = condition.answers[0].reply.declined or "the engine listed no tokens"
            return Report(notes=[f"sampling with {condition.name} was not checked: {why}"])
        if condition.may_be_greedy and not (weighed.information or weighed.deviation):
            text = f"{condition.name}: greedy, which generation_config.json allows"
            return Report.of(label, text, [], [], could_fail=True)
        text = f"{condition.name}: {tokens:,} tokens, {weighed.choices:,} with a choice"
        if condition is self.conditions[0]:
            text += f", listed {'after' if self.after_temperature else 'before'} temperature"
        if weighed.droppable and (asked.unset or asked.temperature == 1):
            text += f"; ignoring the limit would show in {weighed.droppable:.0f}"
        elif error and not weighed.deviation:
            text += f"; smallest detectable temperature error {error:.0%}"
        causes = [_cause(condition, weighed.deviation)] if weighed.deviation else []
        return Report.of(label, text, causes, [], could_fail=bool(error) or weighed.droppable > 5)


def _named(position: Position) -> bool:
    return position.token != UNKNOWN and UNIDENTIFIED not in position.top


def _cause(condition: Condition, deviation: Deviation) -> Cause:
    asked, size = condition.sampling, abs(deviation.size)
    if deviation.feature == "temperature":
        kind, text, size = (
            "temperature",
            f"tokens follow a temperature near {asked.temperature * size:.2f}",
            abs(size - 1),
        )
    elif deviation.feature == "dropped":
        kind, text = "top_p" if asked.top_p < 1 else "top_k", f"{size:.1%} of tokens lie outside the limit"
    else:
        kind, text = _EFFECTS[deviation.feature.removeprefix("tempered ")]
    if asked.unset:
        kind, text = "defaults", f"{text}; the server's defaults are not those of generation_config.json"
    return Cause(kind=kind, text=f"with {condition.name}, {text}", size=size)
