"""Whether a module's output departs from the trusted engine's on the same input, and at which expert."""

from typing import NamedTuple

import numpy as np

from moeval.schema import Frozen

MEAN_MULTIPLE = 2.5  # of the trusted engine's own error against float32
TOKEN_MULTIPLE = 5  # of its largest error on one token
FLOOR = 1e-4  # a relative error that float32 rounding stays under
_LEAST_WITNESSES = 4


class Departure(Frozen):
    layer: int | None  # None when the model was fed other tokens than the prompt's
    module: str
    expert: int | None = None
    error: float | None = None  # relative, on the worst token; None for NaN
    healthy: float | None = None
    tokens: int = 0  # that departed, of `compared`
    compared: int = 0


class Outputs(NamedTuple):
    """One module's, [tokens, size], all from the stack's input to it."""

    stack: np.ndarray
    trusted: np.ndarray
    exact: np.ndarray  # the trusted module in float32


def compare(layer: int, module: str, outputs: Outputs, routing: np.ndarray | None) -> Departure | None:
    """`routing` is the stack's weight for each expert, [tokens, experts]."""
    size = np.linalg.norm(outputs.exact, axis=1).clip(1e-20)
    error, healthy = (np.linalg.norm(output - outputs.exact, axis=1) / size for output in outputs[:2])
    error = np.nan_to_num(error, nan=np.inf, posinf=np.inf)
    # Healthy routers break near ties either way, so there no single token proves anything.
    beyond = error > (np.inf if module == "router" else TOKEN_MULTIPLE * max(healthy.max(), FLOOR))
    typical = MEAN_MULTIPLE * max(healthy.mean(), FLOOR)
    if not beyond.any() and error.mean() <= typical:
        return None
    departed = beyond if beyond.any() else error > typical
    return Departure(
        layer=layer,
        module=module,
        expert=_only_expert(departed, routing) if module == "experts" and routing is not None else None,
        error=float(error.max()) if np.isfinite(error.max()) else None,
        healthy=float(healthy.max()),
        tokens=int(departed.sum()),
        compared=len(error),
    )


def _only_expert(departed: np.ndarray, routing: np.ndarray) -> int | None:
    """The expert that every departing token went to, if most of its tokens departed and many others did not."""
    reached = routing != 0
    common = np.flatnonzero(reached[departed].all(0))
    if departed.sum() < _LEAST_WITNESSES or len(common) == 0:
        return None
    expert = min(common, key=lambda candidate: reached[:, candidate].sum())
    its_tokens = reached[:, expert]
    return int(expert) if departed[its_tokens].mean() > 0.5 and (~its_tokens).sum() >= _LEAST_WITNESSES else None
