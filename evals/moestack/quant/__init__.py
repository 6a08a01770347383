"""Weight formats, one module each."""

from moestack.config import StackConfig
from moestack.quant import fp8
from moestack.weights import WeightFormat

FORMATS = {"FP8_BLOCK_SCALES": fp8.FORMAT}  # by `quant_algo`


def format_of(config: StackConfig) -> WeightFormat | None:
    """None where the experts are not quantised."""
    return FORMATS[config.quant_algo] if config.quant_algo else None
