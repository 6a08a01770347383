"""Failures that the stack can explain."""


class Refused(Exception):
    """The settings or the checkpoint are wrong, on any machine."""


class CannotRun(Exception):
    """This machine lacks the device or the memory."""


class RankFailed(Exception):
    """A rank's process crashed."""
