"""The reference model as users name it. torch is imported only when it is opened."""

from contextlib import AbstractContextManager
from typing import Any, Self

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.local import LocalEngine
from moeval.engines.transformers.config import TransformersConfig
from moeval.formats.capabilities import Traits
from moeval.formats.precision import Precision
from moeval.util.errors import BadInput


class Transformers(LocalEngine):
    """transformers' own model, with none of the stack's code: the engine that references are recorded by."""

    name = "transformers"
    schema = TransformersConfig
    kind = Traits(is_reference=True, leaves_sampling_to_tasks=True)

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Any]:
        from moeval.engines.teardown import released
        from moeval.engines.transformers.session import ReferenceSession

        return released(ReferenceSession(checkpoint, self.config(checkpoint), self.settings))

    @classmethod
    def matching(cls, precision: Precision, checkpoint: Checkpoint) -> Self | None:
        """The one that records the row for `precision`, or None if transformers cannot run it."""
        try:
            engine = cls(dtype=precision.dtype, quant_algo=precision.quant_algo)
            return engine if engine.precision(checkpoint) == precision else None
        except BadInput:
            return None
