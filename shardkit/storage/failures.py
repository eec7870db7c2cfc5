"""How a call to a store can fail. Any other exception leaves the file's state unknown, and the call is tried again."""

import time

from shardkit.errors import Fault

# Time-outs, conflicts with another request, and requests that came too early or too often.
_PASSING = (408, 409, 421, 423, 425, 429, 499)


class Fatal(Exception):
    """The store as a whole cannot be used in this way, as with a wrong key or option."""


class Refusal(Exception):
    """A "no" that no retry changes. It is about this one file if others can be read."""


class Throttled(Exception):
    """The store has said for how long it wants no request."""

    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.seconds = seconds


def http_date(text: str | None) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    parsed = parsedate_tz(text) if text else None
    return mktime_tz(parsed) if parsed else None


def http_outcome(status: int, cause: str, retry_after: str | None = None) -> Fault | Exception:
    """Judge an HTTP status that is no success, in the same way for every store."""
    if status in (404, 410):
        return Fault.MISSING
    if status == 403:
        return Fault.FORBIDDEN
    if (300 <= status < 500 and status not in _PASSING) or status == 501:
        return Refusal(cause)
    if retry_after and retry_after.isdecimal():
        return Throttled(cause, int(retry_after))
    if moment := http_date(retry_after):
        return Throttled(cause, moment - time.time())
    return OSError(cause)
