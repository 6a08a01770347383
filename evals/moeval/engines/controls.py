"""What a session may offer as its `controls`, for a check to put it under a condition and see that it got there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from moeval.engines.protocol import Session, capabilities_of
from moeval.formats.requests import Advance, Reply, Request
from moeval.formats.run import EngineReport
from moeval.formats.serving import Conditions, Counters, Serving


class Controls:
    """Those of an engine that offers none."""

    serving = Serving()

    def applied(self, conditions: Conditions) -> AbstractContextManager[None]:
        return nullcontext()

    def counters(self) -> Counters:
        return {}


class _Flushing(Controls):
    def __init__(self, flush: Callable[[], None]) -> None:
        self.flush = flush

    @contextmanager
    def applied(self, conditions: Conditions) -> Iterator[None]:
        if conditions.cache != "same":
            self.flush()
        yield


def controls_of(session: Session) -> Controls:
    if isinstance(offered := getattr(session, "controls", None), Controls):
        return offered
    return _Flushing(session.flush_cache) if capabilities_of(session).flushes_cache else Controls()  # type: ignore[attr-defined]


class Conditioned:
    """`session`, answering under `conditions`."""

    def __init__(self, session: Session, conditions: Conditions) -> None:
        self.session, self.conditions, self.max_length = session, conditions, session.max_length

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]:
        size = self.conditions.at_once or len(requests)
        with controls_of(self.session).applied(self.conditions):
            groups = [requests[start : start + size] for start in range(0, len(requests), size)]
            return [reply for group in groups for reply in self.session.answer(group, advance)]

    def report(self) -> EngineReport:
        return self.session.report()
