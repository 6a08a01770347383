"""Whether a run asked what its reference asked, and marked the answers by the same key."""

from collections.abc import Sequence
from typing import Protocol

from moeval.references.evidence import Reference
from moeval.runs import Item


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
    differing |= {probe.id for probe in probes if not probe.tokens_hash.startswith(digests[probe.id])}
    if differing:
        return (
            f"{len(differing)} prompts have other tokens than the reference's, such as {min(differing)}: "
            "the data, tokenizer, chat template or lm-eval's wording changed"
        )
    if edited := [i.id for i in items if i.gold_hash and not i.gold_hash.startswith(stored[i.id].gold or "")]:
        return (
            f"{len(edited)} items have other gold answers than the reference's, such as {min(edited)}: "
            "the answer key changed"
        )
    return None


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
    return None
