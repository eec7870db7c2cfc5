"""Tell the user how it goes: with a progress bar, and once, unasked, with what a long wait is for."""

import os
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from shardkit.errors import ShardkitError, UsageError
from shardkit.runtime.display import logger, printable


class ProgressBar:
    """Counts rows on stderr, and is seldom redrawn in a log file.

    tqdm takes 10 ms to load, so a job that is over before anyone could watch it gets one plain line.
    """

    def __init__(self, description: str, quiet: bool, total: int | None = None, done: int = 0) -> None:
        self._description, self._quiet, self._total, self._done = description, quiet or not sys.stderr, total, done
        self._started = time.time()
        self._added = 0
        self._tqdm: Any = None
        self.note = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        with suppress(OSError):
            if self._tqdm is not None:
                self._tqdm.close()
            elif self._total and not self._quiet and error is None:
                done, rate = self._done + self._added, self._added / max(time.time() - self._started, 0.001)
                sys.stderr.write(f"{self._description}: {done:,}/{self._total:,}, {rate:,.0f} rows/s\n")

    def update(self, rows: int) -> None:
        self._added += rows
        if self._quiet or time.time() - self._started < (0.3 if self._total else 2):
            return
        try:
            if self._tqdm is None:
                self._tqdm, rows = self._show(), 0
            self._tqdm.set_postfix_str(self.note, refresh=False)
            self._tqdm.update(rows)
        except OSError:  # a log on a full disk is no reason to stop the work
            self._quiet = True

    def _show(self) -> Any:
        from tqdm import tqdm

        class WithoutThread(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # a thread would rule out forking the workers

        WithoutThread.set_lock(threading.RLock())  # its own is shared between processes, which takes /dev/shm
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        shown = WithoutThread(
            desc=self._description,
            total=self._total,
            initial=self._done,
            unit=" rows",
            unit_scale=(self._total or 10_000) >= 10_000,
            mininterval=0.2 if is_watched else 10,
            miniters=1,
            smoothing=0.05,
            leave=bool(self._total),
            dynamic_ncols=True,
        )
        shown.start_t, shown.n = self._started, self._done + self._added  # as if it had been there all along
        shown.last_print_t = self._started
        shown.refresh()
        return shown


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
