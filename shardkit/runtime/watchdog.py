"""Say once, unasked, what a long wait is for."""

import os
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from shardkit.errors import ShardkitError, UsageError
from shardkit.runtime.display import logger, printable


def stall_seconds() -> float:
    with suppress(ValueError):
        if (seconds := float(os.environ.get("SHARDKIT_STALL_SECONDS", 3))) > 0:
            return seconds
    raise UsageError("SHARDKIT_STALL_SECONDS must be a number of seconds above 0, such as 3, or inf")


def doctor_command(*arguments: object) -> str:
    return shlex.join(["shardkit", "doctor", *map(str, arguments)])


class Watchdog:
    """Watches from a thread, so that it speaks while the wait lasts.

    A stall is one wait of `seconds`, or waits of at least `least` that add up to it in close succession.
    The first wait may be `grace` longer.
    """

    def __init__(self, explain: Callable[[], str], seconds: float, least: float, grace: float = 0) -> None:
        self._explain, self._seconds, self._least, self._grace = explain, seconds, least, grace
        self._since: float | None = None
        self._stop = threading.Event()
        self.has_spoken = False

    def __enter__(self) -> Self:
        self._stop = threading.Event()
        if not self.has_spoken:
            threading.Thread(target=self._watch, args=(self._stop,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()

    def begin_wait(self, is_first: bool = False) -> None:
        self._since = time.monotonic() + (self._grace if is_first else 0)

    def end_wait(self) -> None:
        self._since = None

    def _watch(self, stop: threading.Event) -> None:
        tick, level, noticed = min(self._seconds / 12, 1), 0.0, None
        while level < self._seconds:
            if stop.wait(tick):
                return
            since = self._since
            if since is not None and time.monotonic() - since >= self._least:
                level, noticed = level + (tick if since == noticed else self._least), since
            else:
                level = max(0, level - tick / 4)
        self.has_spoken = True
        with suppress(ShardkitError):
            logger.warning("shardkit: %s", printable(self._explain()))
