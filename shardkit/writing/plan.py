"""Try a few images, and from their size divide the run into rounds and tasks."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shardkit.arrays import Array, scramble
from shardkit.errors import Fault
from shardkit.images import Recipe
from shardkit.options import Layout
from shardkit.writing.job import KEY_END, order_keys
from shardkit.writing.source import Source, file_names
from shardkit.writing.spool import Spool

ROUND_BYTES = 4_000_000_000
ROUND_ROWS = 2_000_000
TASK_BYTES = 12_000_000
TASK_ROWS = 4096
_MIN_TASKS = 32  # so that a small run still spreads over the cores
_WORTH_A_LAST_ROUND = 200_000_000
_SCAN_ROWS = 1 << 17
_EXTENSIONS = ("jpg", "png", "npy")


@dataclass
class Trial:
    """What a few rows from all over the run gave."""

    sources: list[Source]
    faults: dict[int, Fault] = field(default_factory=dict)  # by row
    sizes: list[int] = field(default_factory=list)  # the bytes stored for each good row
    formats: Counter[int] = field(default_factory=Counter)
    seconds_per_row: float = 0

    @property
    def mean_size(self) -> int:
        return sum(self.sizes) // len(self.sizes)


def _spread(start: int, stop: int, count: int) -> Array:
    """Pick about `count` rows, one from each equal stretch, at a place that follows no pattern in the manifest."""
    edges = np.unique(np.linspace(start, stop, count + 1).astype(np.int64))
    rows: Array = edges[:-1] + (scramble(edges[:-1], "trial") % np.diff(edges).astype(np.uint64)).astype(np.int64)
    return rows


def try_rows(spool: Spool, recipe: Recipe) -> Trial:
    """Read a few images of each manifest; more if none is good. The good ones become its witnesses."""
    trial, started = Trial([]), time.process_time()
    for manifest, start, stop in zip(spool.manifests, spool.starts, spool.starts[1:], strict=False):
        witnesses: list[str] = []
        for count in min(max((stop - start) // 400, 4), 64), 64, 1024:
            for selection in spool.select(_spread(start, stop, count)):
                paths, labels = selection.columns()
                fit = np.flatnonzero(selection.faults == 0).tolist()
                for at in np.flatnonzero(selection.faults):
                    trial.faults[int(selection.rows[at])] = Fault(selection.faults[at])
                for position, image in Source(manifest.root).images([paths[at] for at in fit], recipe):
                    row = fit[position]
                    if isinstance(image, Fault):
                        trial.faults[int(selection.rows[row])] = image
                    else:
                        witnesses += file_names([paths[row]])
                        trial.sizes.append(len(image[0]) + len(paths[row]) + len(labels[row]))
                        trial.formats[image[1][0]] += 1
            if witnesses or count >= stop - start:
                break
        trial.sources.append(Source(manifest.root, tuple(sorted(set(witnesses)))))
    trial.seconds_per_row = (time.process_time() - started) / (len(trial.sizes) + len(trial.faults))
    return trial


@dataclass(frozen=True)
class Plan:
    """How the work is divided. A rerun keeps it, and the shards' records do not depend on it."""

    edges: list[int]  # round r has the keys from edges[r] up to edges[r + 1]
    task_rows: int
    image_extension: str

    @classmethod
    def of(cls, rows: int, layout: Layout, trial: Trial) -> "Plan":
        size = trial.mean_size + (1500 if layout.format == "webdataset" else 200)
        rounds = min(rows, max(-(-rows * size // ROUND_BYTES), -(-rows // ROUND_ROWS)))
        end = KEY_END if layout.shuffle else rows
        edges = [end * step // rounds for step in range(rounds + 1)]
        if rows * size > _WORTH_A_LAST_ROUND:  # most shards then reach the disk while it is encoded
            edges.insert(-1, end - (end - edges[-2]) // 6)
        task_rows = max(1, min(TASK_ROWS, TASK_BYTES // size, max(rows // _MIN_TASKS, 16)))
        commonest = max(sorted(trial.formats), key=trial.formats.__getitem__)
        return cls(sorted(set(edges)), task_rows, _EXTENSIONS[commonest])

    def tasks(self, round: int, rows: int, layout: Layout) -> Iterator[Array]:
        """Yield a round's rows task by task, in manifest order: one sweep of the source."""
        low, last = np.uint64(self.edges[round]), np.uint64(self.edges[round + 1] - 1)
        waiting = np.empty(0, np.int64)
        for start in range(0, rows, _SCAN_ROWS):
            span = np.arange(start, min(rows, start + _SCAN_ROWS))
            keys = order_keys(span, layout)
            waiting = np.r_[waiting, span[(low <= keys) & (keys <= last)]]
            while len(waiting) >= self.task_rows:
                yield waiting[: self.task_rows]
                waiting = waiting[self.task_rows :]
        if len(waiting):
            yield waiting
