"""The stack as users name it. torch is imported only when it is opened."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from moestack.config import StackConfig
from moeval.engines.checkpoint import Checkpoint
from moeval.engines.local import LocalEngine
from moeval.engines.protocol import Session
from moeval.engines.stack import autodeploy
from moeval.formats.capabilities import Traits


class Stack(LocalEngine):
    """The fused MoE stack. Its settings are those of `moestack.config.StackConfig`."""

    name = "stack"
    schema = StackConfig
    kind = Traits(translate=autodeploy.translate, can_be_opened_up=True, leaves_sampling_to_tasks=True)
    _audit = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**autodeploy.translate(settings))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return super().with_defaults(autodeploy.translate(defaults))

    def audited(self) -> Self:
        twin = copy.copy(self)
        twin._audit = True
        return twin

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        from moeval.engines.stack.session import open_stack

        return open_stack(
            checkpoint, self.config(checkpoint), self.settings, strict=strict, fault=fault, audit=self._audit
        )
