"""Failures that the stack can explain."""


class InvalidConfig(Exception):
    """The settings or the checkpoint are wrong, on any machine."""


class CannotRun(Exception):
    """This machine lacks the hardware. Nothing was tried, so nothing is known to be broken."""


class Failed(Exception):
    """The machine has what was asked for, and it did not work: memory ran out, or a kernel did not load."""


class RankFailed(Failed):
    """A rank's process crashed."""
