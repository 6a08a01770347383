"""The built-in engines as users name them. torch is imported only when one is opened."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, PositiveInt

from moestack.config import StackConfig
from moeval import settings as nested
from moeval.engines.protocol import Session
from moeval.errors import BadInput
from moeval.models import FP8_BLOCK_SCALES, Checkpoint
from moeval.precision import Algorithm, Dtype, Precision
from moeval.schema import Frozen, parse


class TransformersConfig(Frozen):
    dtype: Dtype = "auto"
    quant_algo: Algorithm = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    experts_implementation: Literal["grouped_mm", "batched_mm", "eager"] = "grouped_mm"
    attn_implementation: Literal["auto", "sdpa", "eager"] = "auto"
    max_batch_size: PositiveInt = 32


class _BuiltIn:
    name: str
    schema: ClassVar[type[BaseModel]]

    def __init__(self, **settings: Any) -> None:
        self.settings = nested.merge(settings)
        asked = {key: self.settings[key] for key in ("dtype", "quant_algo") if key in self.settings}
        self._precision = parse(Precision, asked, self.name)
        if self._precision.quant_algo not in (None, FP8_BLOCK_SCALES):
            raise BadInput(f"{self.name}: unknown quant_algo {asked['quant_algo']!r}; there is {FP8_BLOCK_SCALES}")
        self._config(self._precision)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.settings.items())})"

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return type(self)(**nested.merge(defaults, self.settings))

    def precision(self, checkpoint: Checkpoint) -> Precision:
        dtype = checkpoint.dtype if self._precision.dtype == "auto" else self._precision.dtype
        return Precision(dtype=dtype, quant_algo=checkpoint.quant_algo or self._precision.quant_algo)

    def _config(self, precision: Precision) -> Any:
        resolved = {"dtype": precision.dtype, "quant_algo": precision.quant_algo}
        return parse(self.schema, self.settings | resolved, self.name)


class Transformers(_BuiltIn):
    """transformers' own model, with none of the stack's code: the engine that references are recorded by."""

    name = "transformers"
    schema = TransformersConfig

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Any]:
        if fault is not None:
            raise BadInput("faults are planted in the stack; leave out --fault or use --engine stack")
        from moeval.engines.trusted.session import open_trusted

        return open_trusted(checkpoint, self._config(self.precision(checkpoint)), self.settings)


class Stack(_BuiltIn):
    """The fused MoE stack. Its settings are those of `moestack.config.StackConfig`."""

    name = "stack"
    schema = StackConfig

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        from moeval.engines.stack import open_stack

        return open_stack(checkpoint, self.config(checkpoint), self.settings, strict=strict, fault=fault)

    def config(self, checkpoint: Checkpoint) -> StackConfig:
        return self._config(self.precision(checkpoint))
