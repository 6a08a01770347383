"""A checkpoint's probes with made-up routes, signatures and noise, and engines that depart from them as a test says."""

import functools

import numpy as np

from moeval.formats import top_k
from moeval.formats.checkpoint_probes import (
    Calibrated,
    Calibration,
    CalibrationHeader,
    CheckpointProbes,
    Mistake,
    Packed,
    ProbesHeader,
    Signature,
    Texts,
)
from moeval.formats.run import TokenLogprobs

PROBES, TOKENS, LAYERS, EXPERTS, NOISE = 32, 48, [1, 2, 3], 8, 0.02
SHORT = PROBES * TOKENS
TEXTS = Texts(
    start=(1,),
    short=[((1, 30 + n), (2,) * TOKENS) for n in range(PROBES)],
    seed=1,
    longest=2048,
    words=(2,),
    special=(1,),
)
ROWS = TEXTS.probes[-1].rows.stop
EXPECTED = np.broadcast_to(-0.1 - 0.5 * np.arange(top_k.ASKED_FOR), (ROWS, top_k.ASKED_FOR))
ROUTED = Mistake(kind="routed_scale", what="routed scale", factor=1.002, slope=True)
ATTENTION = Mistake(kind="attention_scale", what="attention scale", factor=1.002, slope=True)
TOO_FEW = Mistake(kind="top_k", what="one expert too few")
LAYER = Mistake(kind="layer", what="the routed experts of layer 2", factor=0.5, layer=2)
# Each one's seed, size and rows. 1% of a scale is 0.4 times the noise.
MISTAKES = {ROUTED: (11, 0.08, SHORT), ATTENTION: (12, 0.08, SHORT), TOO_FEW: (13, 5, 768), LAYER: (14, 5, 288)}


def noise(seed, size=1.0):
    return size * NOISE * np.random.default_rng(seed).standard_normal(EXPECTED.shape)


def along(mistake, amount):
    seed, size, _ = MISTAKES[mistake]
    return noise(seed, size * amount) * (np.arange(ROWS) < SHORT)[:, None]


@functools.cache
def stored(bias=0.0):
    """Healthy implementations lie `bias` along the routed scale's signature."""
    rng = np.random.default_rng(0)
    routes = rng.random((SHORT, len(LAYERS), EXPERTS)).argsort()[..., :2]
    signatures = [
        Signature(mistake, np.arange(rows), along(mistake, 1)[:rows, : top_k.COMPARED])
        for mistake, (_, _, rows) in MISTAKES.items()
    ]
    header = ProbesHeader(checkpoint="0", texts=TEXTS, layers=LAYERS, experts=EXPERTS, mistakes=list(MISTAKES))
    tokens = np.broadcast_to([2, *range(2, 2 + top_k.COMPARED)], (ROWS, 1 + top_k.COMPARED))
    probes = CheckpointProbes(header, tokens, routes, rng.lognormal(0, 0.5, routes.shape), signatures)
    columns = [0, *range(top_k.COMPARED)]
    healthy = np.array([noise(seed) + along(ROUTED, bias) for seed in (1, 2)])[..., columns]
    about = CalibrationHeader(probes=probes.digest, dtype="bfloat16", quant_algo=None, healthy_from=[])
    calibration = Calibration(about, EXPECTED[:, columns], {"usual": healthy})
    return Calibrated(Packed(probes.pack(), "probes"), Packed(calibration.pack(), "calibration"))


def through_expert(layer, expert, size):
    """A change in the tokens that use it, in proportion to what it adds to them."""
    probes, weights, index = stored().probes, np.zeros(ROWS), LAYERS.index(layer)
    weights[:SHORT] = (probes.shares[:, index] * (probes.routes[:, index] == expert)).sum(1)
    return noise(21, size) * weights[:, None]


def from_length(length, size):
    weights = np.concatenate([[(probe.length or 0) >= length] * len(probe.tokens) for probe in TEXTS.probes])
    return noise(22, size) * weights[:, None]


def scored(changes, phase="prefill", listed=top_k.ASKED_FOR, longest=TEXTS.longest):
    values = np.minimum(EXPECTED + changes, 0)
    return [
        TokenLogprobs(
            id=probe.id,
            phase=phase,
            logprobs=values[probe.rows, 0].tolist(),
            chosen=list(probe.tokens),
            top=top_k.pack([dict(enumerate(row, 2)) for row in values[probe.rows].tolist()], listed)
            if listed
            else None,
        )
        for probe in TEXTS.probes
        if (probe.length or 0) <= longest
    ]
