"""What an engine is: a description that can be opened, and the session that then answers requests."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol, Self

from moeval.engines.checkpoint import Checkpoint
from moeval.formats.capabilities import Capabilities, Traits
from moeval.formats.precision import Precision
from moeval.formats.requests import Advance, Generate, Reply, Request, Score
from moeval.formats.run import EngineReport, Phase
from moeval.util.schema import parse
from moeval.util.settings import merge

__all__ = ["BuiltInSession", "Engine", "Generate", "Reply", "Score", "Session", "capabilities_of", "traits_of"]


class Session(Protocol):
    """A loaded model. It may state its `capabilities`, or just list its phases as `drift_paths`."""

    max_length: int

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]: ...

    def report(self) -> EngineReport: ...


class BuiltInSession:
    capabilities: Capabilities

    @property
    def drift_paths(self) -> tuple[Phase, ...]:
        """For a user's session that wraps this one."""
        return self.capabilities.phases


class Engine(Protocol):
    """A picklable description of an engine. A subclass need only define `open`."""

    name: str = "custom"
    settings: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        self.settings = merge(settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.settings.items())})"

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return type(self)(**merge(defaults, self.settings))

    def precision(self, checkpoint: Checkpoint) -> Precision:
        """As the settings declare it, and otherwise as the checkpoint's files say. An algorithm of None means none."""
        declared = {key: value for key, value in self.settings.items() if key in Precision.model_fields}
        precision = parse(Precision, checkpoint.algorithms | declared, self.name)
        return precision.model_copy(update={"dtype": checkpoint.dtype}) if precision.dtype == "auto" else precision

    @abstractmethod
    def open(
        self, checkpoint: Checkpoint, *, strict: bool, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        """Load the model. If `strict`, raise Unavailable rather than fall back from a named setting."""


def capabilities_of(session: Session) -> Capabilities:
    stated = getattr(session, "capabilities", None)
    stated = stated if isinstance(stated, Capabilities) else Capabilities()
    return replace(stated, phases=tuple(getattr(session, "drift_paths", stated.phases)))


def traits_of(engine: Engine) -> Traits:
    """An engine that states none gets those that its settings imply."""
    stated, settings = getattr(engine, "traits", None), engine.settings
    return replace(
        stated if isinstance(stated, Traits) else Traits(),
        tokenizer=settings.get("tokenizer"),
        random_weights=settings.get("load_format") == "dummy",
        uses_local_gpu=not settings.get("url") and settings.get("device") != "cpu",
    )
