"""The progress bar."""

import sys
import threading
import time
from typing import Any, Self


class ProgressBar:
    """Counts rows on stderr, and is seldom redrawn in a log file.

    tqdm takes 10 ms to load, so a job that is over before anyone could watch it gets one plain line.
    """

    def __init__(self, description: str, quiet: bool, total: int | None = None, done: int = 0) -> None:
        self._description, self._quiet, self._total, self._done = description, quiet, total, done
        self._started = time.time()
        self._added = 0
        self._tqdm: Any = None
        self.note = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if self._tqdm is not None:
            self._tqdm.close()
        elif self._total and not self._quiet and error is None:
            rate = self._added / max(time.time() - self._started, 0.001)
            sys.stderr.write(f"{self._description}: {self._done + self._added:,}/{self._total:,}, {rate:,.0f} rows/s\n")

    def update(self, rows: int) -> None:
        self._added += rows
        if self._tqdm is None:
            if self._quiet or time.time() - self._started < (0.3 if self._total else 2):
                return
            self._tqdm, rows = self._show(), 0
        self._tqdm.set_postfix_str(self.note, refresh=False)
        self._tqdm.update(rows)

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
