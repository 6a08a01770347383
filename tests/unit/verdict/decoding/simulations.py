"""`python -m unit.verdict.decoding.simulations`, in tests/, prints the manual's figures for sampling."""

import numpy as np

from moeval.verdict.answers import Position
from moeval.verdict.decoding.draws import Rule, tabulate
from moeval.verdict.decoding.evidence import weigh
from unit.verdict.decoding import chain

STATES = chain.WORDS[:64]
CASES = {
    "temperature 0.7, as asked": (Rule(1 / 0.7), (0.7, 1.0, 0)),
    "temperature 0.7, 2% too high": (Rule(1 / 0.7), (0.714, 1.0, 0)),
    "temperature 0.7, 10% too high": (Rule(1 / 0.7), (0.77, 1.0, 0)),
    "temperature 0.7, 20% too high": (Rule(1 / 0.7), (0.84, 1.0, 0)),
    "temperature 0.7, 20% too low": (Rule(1 / 0.7), (0.56, 1.0, 0)),
    "top_p 0.7, as asked": (Rule(top_p=0.7), (1.0, 0.7, 0)),
    "top_p 0.7, ignored": (Rule(top_p=0.7), (1.0, 1.0, 0)),
}


def weighings(case, tokens, trials):
    rule, settings = CASES[case]
    table = tabulate(
        [Position((), 0, 0, chain.listed(state, 1.0, 1.0, 0, 0.0)[1]) for state in STATES], lambda _: False
    )
    ranked = [np.argsort(-chain.after(state), kind="stable") for state in STATES]
    reached = np.array(
        [chain.filtered(s, *settings, 0.0)[order].cumsum() for s, order in zip(STATES, ranked, strict=True)]
    )
    counts, rng = (table.logprobs[:, :-1] > table.edge[:, None]).sum(1), np.random.default_rng(0)
    for _ in range(trials):
        rows = rng.integers(len(STATES), size=tokens)
        ranks = (reached[rows, :20] < rng.random((tokens, 1))).sum(1)
        draws = type(table)(*(column[rows] for column in table))
        yield weigh(draws._replace(chosen=np.where(ranks < counts[rows], ranks, 20)), rule, whole=True)


def alarms(case, tokens, trials):
    return sum(bool(weighed.deviation) for weighed in weighings(case, tokens, trials))


if __name__ == "__main__":
    for case in CASES:
        print(f"{case}: {alarms(case, 4000, 100)} alarms in 100 runs of 4,000 tokens")
