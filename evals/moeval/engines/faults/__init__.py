"""Planted faults. They are patched into a built engine from outside: the stack has no branch for any of them."""

import math
from dataclasses import dataclass

from moestack.config import StackConfig
from moestack.runtime.engine import Engine
from moestack.runtime.runner import Runner
from moeval.engines.faults import batches, experts, prompts
from moeval.engines.faults.planting import Fault
from moeval.errors import BadInput, suggestion

CATALOG: dict[str, Fault] = {fault.name: fault for module in (experts, batches, prompts) for fault in module.FAULTS}


class Dormant(UserWarning):
    """The configuration lacks what sets a planted fault off."""


@dataclass(frozen=True)
class Planted:
    name: str
    strength: float

    def dormant(self, config: StackConfig) -> str | None:
        """What this configuration lacks to set the fault off."""
        return " and ".join(need.text for need in CATALOG[self.name].needs if not need.met(config)) or None

    def in_runner(self, runner: Runner) -> None:
        if not CATALOG[self.name].in_scheduler and not self.dormant(runner.config):
            CATALOG[self.name].plant(runner, self.strength)

    def in_engine(self, engine: Engine) -> None:
        if CATALOG[self.name].in_scheduler and not self.dormant(engine.config):
            CATALOG[self.name].plant(engine, self.strength)


def choose(request: str) -> Planted:
    """`request` is NAME or NAME=STRENGTH."""
    name, given, text = (part.strip() for part in request.lower().partition("="))
    if name not in CATALOG:
        raise BadInput(f"unknown fault {name!r}{suggestion(name, CATALOG) or '; there are ' + ', '.join(CATALOG)}")
    default = CATALOG[name].strength
    if not given:
        return Planted(name, default or 0)
    if default is None:
        raise BadInput(f"fault {name!r} takes no strength")
    try:
        strength = type(default)(text)
    except ValueError:
        strength = math.nan
    if not math.isfinite(strength) or (isinstance(default, int) and strength < 1):
        kind = "a whole number from 1 up" if isinstance(default, int) else "a number"
        raise BadInput(f"the strength of fault {name!r} is {kind}, not {text!r}")
    return Planted(name, strength)
