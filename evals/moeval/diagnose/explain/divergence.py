"""Whether a module's output diverges from the reference model's on the same input, and at which expert."""

from typing import Annotated, NamedTuple

import numpy as np

from moeval.util.schema import Frozen, stored_as

MEAN_MULTIPLE = 2.5  # of the reference model's own error against float32
TOKEN_MULTIPLE = 5  # of its largest error on one token
FLOOR = 1e-4  # a relative error that float32 rounding stays under
_LEAST_WITNESSES = 4


class Divergence(Frozen):
    layer: int | None  # None when the model was fed other tokens than the prompt's
    module: str
    expert: int | None = None
    error: float | None = None  # relative, on the worst token; None for NaN
    noise_floor: Annotated[float | None, stored_as("healthy")] = None
    tokens: int = 0  # that diverged, of `compared`
    compared: int = 0


class Outputs(NamedTuple):
    """One module's, [tokens, size], all from the stack's input to it."""

    stack: np.ndarray
    reference: np.ndarray
    exact: np.ndarray  # the reference module in float32


def compare(layer: int, module: str, outputs: Outputs, topk_weights: np.ndarray | None) -> Divergence | None:
    """`topk_weights` is the stack's weight for each expert, [tokens, experts]."""
    size = np.linalg.norm(outputs.exact, axis=1).clip(1e-20)
    error, floor = (np.linalg.norm(output - outputs.exact, axis=1) / size for output in outputs[:2])
    error = np.nan_to_num(error, nan=np.inf, posinf=np.inf)
    # Healthy routers break near ties either way, so there no single token proves anything.
    beyond = error > (np.inf if module == "router" else TOKEN_MULTIPLE * max(floor.max(), FLOOR))
    typical = MEAN_MULTIPLE * max(floor.mean(), FLOOR)
    if not beyond.any() and error.mean() <= typical:
        return None
    diverged = beyond if beyond.any() else error > typical
    return Divergence(
        layer=layer,
        module=module,
        expert=_only_expert(diverged, topk_weights) if module == "experts" and topk_weights is not None else None,
        error=float(error.max()) if np.isfinite(error.max()) else None,
        noise_floor=float(floor.max()),
        tokens=int(diverged.sum()),
        compared=len(error),
    )


def _only_expert(diverged: np.ndarray, topk_weights: np.ndarray) -> int | None:
    """The expert that every diverging token went to, if most of its tokens diverged and many others did not."""
    reached = topk_weights != 0
    common = np.flatnonzero(reached[diverged].all(0))
    if diverged.sum() < _LEAST_WITNESSES or len(common) == 0:
        return None
    expert = min(common, key=lambda candidate: reached[:, candidate].sum())
    its_tokens = reached[:, expert]
    return int(expert) if diverged[its_tokens].mean() > 0.5 and (~its_tokens).sum() >= _LEAST_WITNESSES else None
