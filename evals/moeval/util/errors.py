"""Failures that a user can act on. Each is shown as one line, with no traceback."""

import difflib
import errno
from collections.abc import Iterable

_OF_THE_DISK = (errno.EACCES, errno.EDQUOT, errno.EIO, errno.ENOSPC, errno.EROFS)


class MoevalError(Exception):
    exit_status = 3


class BadInput(MoevalError):
    """A name, setting or file is wrong."""

    exit_status = 2


class BadSetting(BadInput):
    """Carries the dotted key, so that whoever read the file can add its line."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class IgnoredSetting(UserWarning):
    """A setting from another tool's file has no effect here."""


class Unreachable(BadInput):
    """A model or data set is neither cached nor downloadable here. pytest skips the case."""


class EngineError(MoevalError):
    """The engine crashed, hung, or gave answers that cannot be judged."""


class NotFinite(EngineError):
    WORDS = "the engine gave a NaN or infinite log-probability"  # `moeval bisect` knows it by these, in any release

    def __init__(self, item: str, decode: bool) -> None:
        super().__init__(item, decode)
        self.item, self.decode = item, decode

    def __str__(self) -> str:
        return f"{self.WORDS} on {self.item}"


class Refused(EngineError):
    """The engine will not serve a request of this form or length."""


class Unnamed(EngineError):
    """A server generated a token and did not say which."""


class Unavailable(EngineError):
    """The configuration cannot be tried here as named, so pytest skips it. What is tried and fails is never this."""


def is_disk_fault(error: OSError) -> bool:
    """A download that fails so is an error: what it asked for is not absent."""
    return error.errno in _OF_THE_DISK


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause to append to a message about an unknown name."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
