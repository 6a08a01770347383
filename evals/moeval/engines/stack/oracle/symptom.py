"""Says which expert's rows are wrong, and how."""

from collections import Counter

import torch

from moestack.weights import ExpertWeights
from moeval.engines.stack.oracle.experts import Recomputed, Rows, ratios
from moeval.engines.stack.oracle.rounding import NEGLIGIBLE, Format, true_float32
from moeval.formats.symptom import NOT_FINITE, Symptom

Tensor = torch.Tensor

_LOOKED_AT = 32  # wrong rows
_EXPLAINED = 0.25  # the share of a row's squared error that must lie along an expert's part, to blame the expert


@true_float32()
def describe(ids: Tensor, judged: Tensor, wrong: Tensor, rows: Rows, weights: ExpertWeights) -> Symptom:
    """`ids` is the whole call's. `rows` are its tokens `judged`, in order, and `wrong` is a mask over those."""
    tokens = judged[wrong]
    some = wrong.nonzero()[:, 0][:: -(-len(tokens) // _LOOKED_AT)]
    rows = rows.take(some)
    found = Recomputed(rows, weights)
    if (rows.ids < 0).all():
        what = NOT_FINITE if not rows.output.isfinite().all() else "not zero"
        return Symptom(kind="wrong", what=what, tokens=tuple(tokens.tolist()))
    expert = _blame(ids, judged[some], found)
    own = (rows.ids == expert).any(1)
    what = _how(found, own, (found.parts * (rows.ids == expert)[..., None]).sum(1))
    members = (ids == expert).any(1).nonzero()[:, 0]
    places = torch.isin(members, tokens).nonzero()[:, 0]
    return Symptom(
        kind="wrong",
        what=what,
        expert=expert,
        rows=len(members),
        wrong=tuple(places.tolist()),
        tokens=tuple(members[places].tolist()),
        everywhere=len(places) == int(torch.isin(members, judged).sum()) and len(places) > min(2, len(members) - 1),
    )


@true_float32()
def common_factor(rows: Rows, weights: ExpertWeights) -> tuple[float, float] | None:
    """The one factor that is all that is wrong with these rows, if there is one, and how far off that may be."""
    some = rows.take(slice(None, None, -(-len(rows.ids) // (4 * _LOOKED_AT))))
    expected = Recomputed(some, weights).expected
    factors = (some.output * expected).sum(1) / (expected**2).sum(1)
    factors = factors[factors.isfinite()]
    factor = float(factors.nanmedian())
    if not 0.05 < factor < 100 or (ratios(rows._replace(output=rows.output.float() / factor), weights) > 1).any():
        return None
    spread = float((factors - factor).abs().median())
    return factor, Format.of(rows.hidden.dtype).unit + 8 * spread / len(factors) ** 0.5


def _blame(ids: Tensor, tokens: Tensor, found: Recomputed) -> int:
    """The expert whose part explains the errors; failing that, one that most wrong rows share, or that they end."""
    along = torch.cosine_similarity(found.parts, found.error[:, None], dim=2, eps=NEGLIGIBLE).nan_to_num(0) ** 2
    votes: Counter[int] = Counter()
    for token, experts, shares in zip(tokens.tolist(), ids[tokens].tolist(), along.tolist(), strict=True):
        for expert, share in zip(experts, shares, strict=True):
            if expert >= 0:
                members = (ids == expert).any(1).nonzero()[:, 0]
                edges = 2 * (token == int(members[-1])) + (token == int(members[0]))
                votes[expert] += 4 + edges + round(100 * share) * (share > _EXPLAINED)
    return votes.most_common(1)[0][0]


def _how(found: Recomputed, own: Tensor, part: Tensor) -> str:
    """`own` marks the rows of the blamed expert, and `part` is what it should add to each."""
    error = found.error[own]
    if not error.isfinite().all():
        return NOT_FINITE
    noise = 2 * found.total_variance[own].sum()
    for basis in (part[own], found.expected[own]):
        change = float((error * basis).sum() / (basis**2).sum().clamp_min(NEGLIGIBLE**2))
        left = ((error - change * basis) ** 2).sum()
        if left <= noise and change**2 * (basis**2).sum() > left / 4:
            if abs(1 + change) < 0.05:
                return "zero"
            return f"multiplied by {1 + change:.{3 if abs(change) > 0.02 else 6}g}"
    by_column = (error**2).sum(0)
    columns = (by_column > 16 * found.total_variance[own].sum() / len(by_column)).nonzero()[:, 0].tolist()
    if columns and columns[-1] - columns[0] < len(by_column) / 2 and by_column[columns].sum() > by_column.sum() / 2:
        return f"wrong in columns {columns[0]} to {columns[-1]}"
    share = 100 * float(error.norm() / found.expected[own].norm().clamp_min(NEGLIGIBLE))
    return f"off by {share:.2g}%" if share < 100 else "wholly wrong"
