"""Which cause fits a failure, if any does, and its words."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from moeval.formats.causes import Cause
from moeval.formats.ranks import rank_text
from moeval.verdict.below_noise.directions import PARTS, Estimate, factor_of
from moeval.verdict.below_noise.experts import Group, Scan

_PLAIN = 0.7  # an agreement that leaves room for nothing else
_TWINS = 0.9  # of the best agreement
_CONTRAST_OF_ONE, _CONTRAST_OF_MANY = 1.5, 1.3  # every token takes something from a group of many experts
_NEARLY_HEALTHY = 1.25
_CLEAR, _CLEAR_AMONG_HEALTHY = 14, 6.5
_LEAST_LOST, _LEAST_AGREEMENT, _LEAD = 0.25, 0.1, 3  # for a layer or rank that adds something wrong


def causes(estimates: Sequence[Estimate], scan: Scan | None, experts: int) -> list[Cause]:
    """Most likely first."""
    fitting = _best([estimate for estimate in estimates if estimate.failed and estimate.fits])
    named = list(map(cause_of, fitting))
    if fitting and fitting[0].agreement(fitting[0].rows) >= _PLAIN:
        return named
    if scan and scan.failed and _stands_alone(scan, rivalled=bool(fitting)):
        found = _stands_out(scan, experts)
        sized = [c for c in named if (c.kind, c.layer, c.rank) == (found.kind, found.layer, found.rank)]
        return list(dict.fromkeys([*(sized or [found]), *named]))
    return named or _harmed_part(estimates)


def _stands_alone(scan: Scan, *, rivalled: bool) -> bool:
    """A mistake in every token also moves some experts' tokens more than the rest."""
    if scan.others < _NEARLY_HEALTHY and not rivalled:
        return scan.clarity >= _CLEAR_AMONG_HEALTHY
    one = scan.group.layer is not None and scan.group.expert is not None
    return scan.clarity >= _CLEAR and scan.heavy >= (_CONTRAST_OF_ONE if one else _CONTRAST_OF_MANY) * scan.others


def cause_of(estimate: Estimate) -> Cause:
    mistake = estimate.mistake
    where = mistake.model_dump(include={"kind", "layer", "rank", "ranks"})
    if mistake.factor is None:
        return Cause(text=mistake.what, size=round(estimate.amount, 2), **where)
    factor = factor_of(mistake, estimate.amount)
    text = f"{mistake.what}{': output' * (mistake.kind in PARTS)} {departure(factor, mistake.kind)}"
    return Cause(text=text, size=float(f"{abs(factor - 1):.3g}"), **where)


def departure(factor: float, kind: str) -> str:
    if factor >= 1.5 or (kind == "rope" and factor <= 0.5):
        return f"about {float(f'{max(factor, 1 / factor):.2g}'):g}× too {'high' if factor > 1 else 'low'}"
    percent = min(100 * abs(factor - 1), 100)
    shown = round(percent, 1) if percent < 0.9 else round(2 * percent) / 2 if percent < 5 else round(percent)
    return f"about {shown:g}% too {'high' if factor > 1 else 'low'}"


def group_text(group: Group, experts: int) -> str:
    if group.ranks is not None and group.rank is not None:
        return rank_text(group.rank, group.ranks, experts)
    if group.expert is None:
        return f"the routed experts of layer {group.layer}"
    return f"expert {group.expert} of {'every layer' if group.layer is None else f'layer {group.layer}'}"


def _best(fitting: list[Estimate]) -> list[Estimate]:
    """With those of other kinds that the probes cannot tell from it, in the catalogue's order."""
    if not fitting:
        return []
    common = reduce(np.intersect1d, (estimate.rows for estimate in fitting))
    agreements = {e: e.agreement(common if len(common) else e.rows) for e in fitting}
    best = max(fitting, key=agreements.__getitem__)
    # Few probes hold a part's signature, so a mistake of the whole model that comes close is likelier.
    if best.mistake.kind in PARTS:
        close = (e for e in fitting if e.mistake.kind not in PARTS and agreements[e] >= _TWINS * agreements[best])
        best = max(close, key=agreements.__getitem__, default=best)
    twins = [e for e in fitting if e.mistake.kind not in PARTS and agreements[e] >= _TWINS * agreements[best]]
    kinds = dict.fromkeys(e.mistake.kind for e in twins)
    found = [max((e for e in twins if e.mistake.kind == kind), key=agreements.__getitem__) for kind in kinds] or [best]
    return sorted(found, key=lambda e: agreements[e] < 0.97 * agreements[best])


def _stands_out(scan: Scan, experts: int) -> Cause:
    group = scan.group
    kind = "expert" if group.expert is not None else "layer" if group.layer is not None else "rank"
    text = f"{group_text(group, experts)}: its tokens moved {scan.heavy / scan.others:.1f}× as far as the others"
    return Cause(kind=kind, text=text, **group._asdict())


def _harmed_part(estimates: Sequence[Estimate]) -> list[Cause]:
    """A part that adds the wrong thing has lost its own output, while the rest of the change has no direction."""
    parts = sorted((e for e in estimates if e.mistake.kind in PARTS), key=lambda e: -e.agreement(e.rows))
    if not (parts and (best := parts[0]).failed and best.amount >= _LEAST_LOST):
        return []
    peers = [e for e in parts[1:] if (e.mistake.kind, e.mistake.ranks) == (best.mistake.kind, best.mistake.ranks)]
    least = max([_LEAST_AGREEMENT, *(_LEAD * e.agreement(e.rows) for e in peers)])
    update = {"text": f"{best.mistake.what}: output partly or wholly wrong", "size": None}
    return [cause_of(best).model_copy(update=update)] if best.agreement(best.rows) >= least else []
