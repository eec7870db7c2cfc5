"""The progress bar."""

import sys
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread of its own, which would rule out forking the workers


def bar(description: str, quiet: bool, total: int | None = None, done: int = 0) -> "tqdm[Any]":
    """Return a bar of rows on stderr, seldom redrawn in a log file. One with no total shows only if it is slow."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return _Bar(
        desc=description,
        total=total,
        initial=done,
        unit=" rows",
        unit_scale=(total or 10_000) >= 10_000,
        disable=quiet,
        mininterval=0.2 if is_watched else 10,
        miniters=1,
        smoothing=0.05,
        delay=0 if total else 2,
        leave=bool(total),
        dynamic_ncols=True,
    )
