"""Whether a run asked what its reference asked, and marked the answers by the same key."""

from collections.abc import Sequence
from typing import Protocol

from moeval.formats.evidence import Reference
from moeval.formats.run import Item
from moeval.verdict.paired import sign_flip_p_value

_BEYOND_LUCK = 1e-6


class Hashed(Protocol):
    """An item, before or after it has run."""

    @property
    def id(self) -> str: ...

    @property
    def tokens_hash(self) -> str: ...

    @property
    def gold_hash(self) -> str | None: ...


def incomparable(items: Sequence[Hashed], probes: Sequence[Hashed], reference: Reference) -> str | None:
    """Why these items, and these prompts of the reference's probes, cannot be judged against it, if they cannot."""
    stored = reference.items
    items = items if stored else []
    if unknown := sorted(item.id for item in items if item.id not in stored):
        return (
            f"the reference holds {len(stored)} items and lacks {len(unknown)} of the {len(items)} asked for, "
            f"such as {unknown[0]}"
        )
    digests = {probe.id: probe.digest for probe in reference.probes}
    differing = {item.id for item in items if not item.tokens_hash.startswith(stored[item.id].digest)}
    differing |= {probe.id for probe in probes if not probe.tokens_hash.startswith(digests.get(probe.id, ""))}
    if differing:
        return (
            f"{len(differing)} prompts have other tokens than the reference's, such as {min(differing)}: "
            "the data, tokenizer, chat template or lm-eval's wording changed"
        )
    if edited := other_golds(items, reference):
        return (
            f"{len(edited)} items have other gold answers than the reference's, such as {min(edited)}: "
            "the answer key changed"
        )
    return None


def other_golds(items: Sequence[Hashed], reference: Reference) -> list[str]:
    """The items that ask what the reference's asked, and expect another answer."""
    same = [(i, old) for i in items if (old := reference.items.get(i.id)) and i.tokens_hash.startswith(old.digest)]
    return [item.id for item, old in same if item.gold_hash and not item.gold_hash.startswith(old.gold or "")]


def unchecked_key(items: Sequence[Item], reference: Reference) -> bool:
    return any(item.gold_hash and item.id in reference.items and not reference.items[item.id].gold for item in items)


def scored_differently(items: Sequence[Item], reference: Reference) -> str | None:
    """Shows a changed key or filter, also where the row has no digests of its gold answers."""
    stored = reference.items
    same_text = [item for item in items if item.text and item.text == reference.answers.get(item.id)]
    # Unfinished reasoning scores nothing, whatever its text.
    if rescored := [i.id for i in same_text if i.finish_reason != "length" and i.score != stored[i.id].score]:
        return (
            f"{len(rescored)} answers equal the reference's and have another score, such as {min(rescored)}: "
            "the answer key or the scoring changed"
        )
    if unchecked_key(items, reference) and reference.row.higher_is_better:
        changes = [item.score - stored[item.id].score for item in items]
        if sign_flip_p_value([-change for change in changes]) < _BEYOND_LUCK:
            return (
                f"{sum(change > 0 for change in changes)} items were gained, which is far beyond chance, "
                "and the row has no digests of its gold answers: the answer key may have changed"
            )
    return None
