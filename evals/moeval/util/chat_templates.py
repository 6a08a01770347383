"""Chat templates that print today's date."""

import datetime
import re

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def on_day(template: str, day: datetime.datetime) -> str:
    return _TODAY.sub(lambda call: repr(day.strftime(call[2])), template)
