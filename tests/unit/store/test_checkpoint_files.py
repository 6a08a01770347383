import io

import numpy as np
import pytest

from moeval.formats import arrays
from moeval.formats.checkpoint_probes import (
    Calibration,
    CalibrationHeader,
    CheckpointProbes,
    Mistake,
    ProbesHeader,
    Signature,
    Texts,
)
from moeval.util.errors import BadInput

HEADER = CalibrationHeader(probes="0", dtype="bfloat16", quant_algo=None, healthy_from=[])


def test_the_files_stay_small_at_qwen3_30bs_shape_even_with_nothing_to_compress():
    rng, vocabulary, short = np.random.default_rng(0), 151936, 128 * 64
    drawn = rng.integers(vocabulary, size=(128, 80)).tolist()
    texts = Texts(start=(), short=[(t[:16], t[16:]) for t in drawn], seed=1, longest=8192, words=drawn[0], special=())
    own = [token for probe in texts.probes for token in probe.tokens]
    tokens = np.column_stack([own, rng.integers(vocabulary, size=(len(own), 16))])
    counts = [short] * 5 + [1024] * 20 + [384] * (48 + 14)  # slopes, large mistakes, layers and ranks
    signatures = [Signature(Mistake(kind="", what=""), np.arange(n), rng.normal(size=(n, 16))) for n in counts]
    header = ProbesHeader(
        checkpoint="0", texts=texts, layers=range(48), experts=128, mistakes=[s.mistake for s in signatures]
    )
    routes = rng.integers(128, size=(short, 48, 8))
    assert len(CheckpointProbes(header, tokens, routes, rng.lognormal(size=routes.shape), signatures).pack()) < 8e6

    runs = {"usual": 2, "float32_logits": 2, "other_quantiser": 1}
    healthy = {name: rng.normal(0, 0.1, (count, *tokens.shape)) for name, count in runs.items()}
    assert len(Calibration(HEADER, -rng.exponential(0.5, tokens.shape).cumsum(1), healthy).pack()) < 0.8e6


def test_a_file_that_holds_a_pickle_is_refused_unopened():
    file = io.BytesIO()
    np.savez(file, header=np.array([HEADER], object))
    with pytest.raises(BadInput, match=r"x\.npz is truncated or corrupt: .*allow_pickle=False"):
        Calibration.unpack(file.getvalue(), "x.npz")


def test_a_newer_format_is_refused():
    with pytest.raises(BadInput, match="format 2 is newer"):
        Calibration.unpack(arrays.pack(HEADER.model_construct(**dict(HEADER) | {"format": 2}), {}), "x.npz")
