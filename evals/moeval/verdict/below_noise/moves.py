"""How an engine's log-probabilities moved on a checkpoint's probes, beside how healthy implementations' did."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moeval.formats import top_k
from moeval.formats.checkpoint_probes import Calibrated, Healthy
from moeval.formats.run import TokenLogprobs
from moeval.verdict.distances import edge

RESOLUTION = 0.002  # nats, of a packed list


@dataclass(frozen=True, eq=False)
class Moves:
    """In one phase. Arrays have a row for each position, and most a column for each of the reference's likeliest."""

    expected: np.ndarray
    changes: np.ndarray
    listed: np.ndarray  # where the change is known
    compared: np.ndarray  # and where it is at least a fall to the edge of the engine's list
    healthy: np.ndarray  # the changes of each healthy implementation
    own: np.ndarray  # [1 + implementations, rows]: the probe's own token by the engine, or NaN, and by each of them
    own_expected: np.ndarray
    probe: np.ndarray  # each row's

    @cached_property
    def read(self) -> np.ndarray:
        return self.compared.sum(1) > 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return size_of(centred(self.changes, self.compared), self.compared)

    @cached_property
    def healthy_sizes(self) -> np.ndarray:
        return size_of(centred(self.healthy, self.compared), self.compared)

    def level(self, rows: np.ndarray) -> float:
        """The changes' size over the healthy ones', as a geometric mean."""
        rows = rows[self.read[rows]]
        return float(np.exp(np.log(self.sizes[rows] / self.healthy_sizes[:, rows]).mean())) if len(rows) else 1.0


def centred(values: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """One token's change moves all the others alike through the softmax, and the mean takes that out."""
    kept = values * compared
    return (kept - kept.sum(-1, keepdims=True) / np.maximum(compared.sum(-1, keepdims=True), 1)) * compared


def size_of(changes: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """Each row's root mean square."""
    return np.sqrt((changes**2).sum(-1) / np.maximum(compared.sum(-1) - 1, 1) + RESOLUTION**2)


def moves_of(stored: Calibrated, scored: Sequence[TokenLogprobs], quantiser: str | None) -> Moves:
    tokens, calibration, probes = stored.probes.tokens[:, 1:], stored.calibration, stored.probes.header.texts.probes
    expected, by_id = calibration.logprobs[:, 1:], {each.id: each for each in scored}
    changes, own = np.zeros(tokens.shape), np.full(len(tokens), np.nan)
    listed, compared = np.zeros((2, *tokens.shape), bool)
    for probe in probes:
        if each := by_id.get(probe.id):
            rows = slice(probe.rows.start, probe.rows.start + len(each.logprobs))
            own[rows] = each.logprobs
            own[rows][each.missing] = np.nan
            if each.top:
                changes[rows], listed[rows], compared[rows] = _at(tokens[rows], expected[rows], top_k.unpack(each.top))

    like: Healthy = "float32_logits" if all(each.float32_logits for each in scored) else "usual"
    like = like if calibration.header.quantiser in (None, quantiser) else "other_quantiser"
    healthy, own_expected = calibration.healthy.get(like, calibration.healthy["usual"]), calibration.logprobs[:, 0]
    return Moves(
        expected=expected,
        changes=changes,
        listed=listed,
        compared=compared,
        healthy=healthy[..., 1:],
        own=np.vstack([own, own_expected + healthy[..., 0]]),
        own_expected=own_expected,
        probe=np.repeat(np.arange(len(probes)), [len(probe.tokens) for probe in probes]),
    )


def _at(tokens: np.ndarray, expected: np.ndarray, lists: top_k.TopLists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    same = tokens[:, :, None] == lists.tokens[:, None, :]
    found, fallen = same.any(2), np.minimum(edge(lists) - expected, 0)
    changes = np.where(found, (same * lists.logprobs[:, None, :]).sum(2) - expected, fallen)
    # Near the end of a list a token is seen only if it has risen, which would bias its change.
    early = np.arange(top_k.COMPARED) < lists.listed.sum(1, keepdims=True) * top_k.COMPARED / top_k.ASKED_FOR
    hidden = ~found & (fallen == 0) & (lists.tokens == top_k.UNIDENTIFIED).any(1, keepdims=True)
    return changes, early & found, early & ~hidden
