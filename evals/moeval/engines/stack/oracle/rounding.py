"""What rounding can do to a row, from the number format alone.

Each rounding is taken as independent, and uniform within the format's largest relative error. To first order, a row's
error is then sub-Gaussian, with a variance along any direction that follows from the row's own values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

SIGMAS = 8.0  # exceeded with a probability below 2.6e-14
NEGLIGIBLE = 1e-15  # the squares of smaller errors underflow in float32
_FLOAT32_UNIT = 2.0**-18  # not 2^-24, since sums of thousands of terms round at every step, here and in the kernel


class Format(NamedTuple):
    unit: float  # the largest relative error of one rounding
    underflow: float  # the largest absolute error of one rounding, near zero

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Format":
        about = torch.finfo(dtype)
        return cls(max(about.eps / 2, _FLOAT32_UNIT), about.tiny * about.eps / 2)

    @property
    def variance(self) -> float:
        """Of one rounding of a value of 1."""
        return self.unit**2 / 3


def limit_along_error(total: torch.Tensor, along: torch.Tensor) -> torch.Tensor:
    """For the error's length, given the variance in all directions together and along the error itself.

    The error chooses that direction, so this is a bound over all directions at once, with SIGMAS' probability. It holds
    whether the noise is spread over a row or comes from one massive value.
    """
    return (2 * total + 2 * SIGMAS**2 * along).sqrt()


def directions(vectors: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1, eps=NEGLIGIBLE)


def as_ratio(error: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """Above 1 where the error is beyond its limit, or is not a number."""
    return (error / (limit + NEGLIGIBLE)).nan_to_num(torch.inf, torch.inf)


@contextmanager
def true_float32() -> Iterator[None]:
    """A kernel's module may have let torch round float32 products."""
    settings = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    lowered = [(each, each.fp32_precision) for each in settings if each.fp32_precision not in ("none", "ieee")]
    for each, _ in lowered:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each, precision in lowered:
            each.fp32_precision = precision
