"""Divide a split's rows into rounds and tasks, by the size of their images."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardkit.formats.framing import shard_format
from shardkit.runtime.arrays import Array
from shardkit.writing.job import KEY_END, order_keys
from shardkit.writing.settings import Layout
from shardkit.writing.splits import SplitRows
from shardkit.writing.trial import Trial

ROUND_BYTES = 4_000_000_000
ROUND_ROWS = 2_000_000
TASK_BYTES = 16_000_000
TASK_ROWS = 8192
_MIN_TASKS = 32  # so that a small run still spreads over the cores
_WORTH_A_TASK = 1250  # rows; a smaller task of crops spends much of its time on being a task
_SCAN_ROWS = 1 << 17
_EXTENSIONS = ("jpg", "png", "npy")


class Schedule(NamedTuple):
    """How the work is divided. A rerun keeps it, and the shards' records do not depend on it."""

    edges: list[int]  # round r has the keys from edges[r] up to edges[r + 1]
    task_rows: int
    image_extension: str

    @classmethod
    def of(cls, rows: SplitRows, layout: Layout, trial: Trial) -> "Schedule":
        count, size = max(1, rows.count), trial.mean_size + shard_format(layout.format).FRAMING_BYTES
        rounds = min(count, math.ceil(max(count * size / ROUND_BYTES, count / ROUND_ROWS)))
        end = KEY_END if layout.shuffle else count
        edges = [end * step // rounds for step in range(rounds + 1)]
        if not layout.shuffle and rows.count < len(rows.is_chosen):  # a row's key is its position among all rows
            edges = [0, *np.flatnonzero(rows.is_chosen)[edges[1:-1]].tolist(), len(rows.is_chosen)]
        wanted = max(count // _MIN_TASKS, min(count // 8, _WORTH_A_TASK), 16)
        task_rows = max(1, min(wanted, TASK_ROWS, TASK_BYTES // size))
        commonest = max(sorted(trial.formats), key=trial.formats.__getitem__, default=0)
        return cls(sorted(set(edges)), task_rows, _EXTENSIONS[commonest])

    def tasks(self, round: int, is_chosen: Array, layout: Layout) -> Iterator[Array]:
        """Yield the positions of a round's rows task by task, in manifest order: one sweep of the source."""
        low, last = np.uint64(self.edges[round]), np.uint64(self.edges[round + 1] - 1)
        waiting = np.empty(0, np.int64)
        for start in range(0, len(is_chosen), _SCAN_ROWS):
            span = np.flatnonzero(is_chosen[start : start + _SCAN_ROWS]) + start
            keys = order_keys(span, layout)
            waiting = np.r_[waiting, span[(low <= keys) & (keys <= last)]]
            while len(waiting) >= self.task_rows:
                yield waiting[: self.task_rows]
                waiting = waiting[self.task_rows :]
        if len(waiting):
            yield waiting
