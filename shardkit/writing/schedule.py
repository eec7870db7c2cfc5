"""Try a few images, so that a wrong root fails in seconds, and divide the rows into rounds and tasks by their size."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardkit.dataset.paths import file_names
from shardkit.errors import Fault
from shardkit.formats.framing import shard_format
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array, scattered
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.sources.rejects import all_bad_rows, bad_rows, too_many
from shardkit.sources.spool import Spool
from shardkit.writing.fetch import FileFetcher, stop_if_fatal
from shardkit.writing.plan import KEY_END, order_keys
from shardkit.writing.settings import Layout
from shardkit.writing.splits import SplitRows

ROUND_BYTES = 4_000_000_000
ROUND_ROWS = 2_000_000
TASK_BYTES = 16_000_000
TASK_ROWS = 8192
_MIN_TASKS = 32  # so that a small run still spreads over the cores
_WORTH_A_TASK = 1250  # rows; a smaller task of crops spends much of its time on being a task
_SCAN_ROWS = 1 << 17
_EXTENSIONS = ("jpg", "png", "npy")


def _picks(positions: range, is_chosen: Array) -> list[Array]:
    """Return ever more of a manifest's rows, to be tried in turn until one is good."""
    own = is_chosen[positions.start : positions.stop]
    rows = int(np.count_nonzero(own))
    counts = min(max(rows // 400, 4), 64), 64, 1024
    if rows == len(own):
        return [scattered(positions.start, positions.stop, count) for count in counts]
    if not rows:
        return []
    chosen = np.flatnonzero(own) + positions.start
    # Where the only new rows of a grown manifest are bad, the stored ones can still be found good.
    return [*(chosen[scattered(0, rows, count)] for count in counts), scattered(positions.start, positions.stop, 64)]


class Trial:
    """Reads a few images of each manifest; more if none is good."""

    def __init__(self, spool: Spool, is_chosen: Array, schema: Schema, recipe: Recipe) -> None:
        self.fetchers = [FileFetcher(spooled.description, schema) for spooled in spool.manifests]
        self.formats: Counter[int] = Counter()  # of the good rows
        self.bytes = 0  # that are stored for them
        started, tried, hopeless = time.process_time(), 0, []
        for spooled, fetcher in zip(spool.manifests, self.fetchers, strict=True):
            good_paths, bad = list[str](), all_bad_rows([])
            for positions in _picks(spooled.positions, is_chosen):
                for _, block in spool.select(positions[~np.isin(positions, bad["position"])]):
                    for checked in fetcher.checked(block, recipe):
                        bad = all_bad_rows([bad, bad_rows(checked.numbers)])
                        good_paths += self._count(checked.good())
                stop_if_fatal(bad[is_chosen[bad["position"]]])
                if good_paths:
                    break
            tried += len(good_paths) + len(bad)
            fetcher.known_good = sorted(set(file_names(good_paths, fetcher.drop_prefix)))
            if len(bad) and not good_paths:
                has_tried_all = len(bad) >= is_chosen[spooled.positions.start : spooled.positions.stop].sum()
                hopeless.append((bad[is_chosen[bad["position"]]], has_tried_all, fetcher))
        # With no good file, a missing one cannot be told from an outage.
        for bad, has_tried_all, fetcher in hopeless:
            if not has_tried_all or not self.formats:
                for _, refused in spool.select(bad["position"][bad["fault"] == Fault.REFUSED][:1].astype(np.int64)):
                    fetcher.root.raise_refusal(fetcher.names(refused)[0])
                raise too_many(spool, bad, None)
        self.seconds_per_row = (time.process_time() - started) / max(tried, 1)

    def _count(self, good: Block) -> list[str]:
        if good:
            self.formats.update(good.numbers["format"].tolist())
            self.bytes += sum(map(len, chain(*good.files.values(), *good.cells.values())))
        return good.paths


class Schedule(NamedTuple):
    """How the work is divided. A rerun keeps it, and the shards' records do not depend on it."""

    edges: list[int]  # round r has the keys from edges[r] up to edges[r + 1]
    task_rows: int
    image_extension: str

    @classmethod
    def of(cls, rows: SplitRows, layout: Layout, trial: Trial) -> Schedule:
        count, size = max(1, rows.count), trial.bytes // max(1, trial.formats.total())
        size += shard_format(layout.format).FRAMING_BYTES
        rounds = min(count, math.ceil(max(count * size / ROUND_BYTES, count / ROUND_ROWS)))
        end = KEY_END if layout.shuffle else count
        edges = [end * step // rounds for step in range(rounds + 1)]
        if not layout.shuffle and rows.count < len(rows.is_chosen):  # a row's key is its position among all rows
            edges = [0, *np.flatnonzero(rows.is_chosen)[edges[1:-1]].tolist(), len(rows.is_chosen)]
        wanted = max(count // _MIN_TASKS, min(count // 8, _WORTH_A_TASK), 16)
        task_rows = max(1, min(wanted, TASK_ROWS, TASK_BYTES // size))
        commonest = max(sorted(trial.formats), key=trial.formats.__getitem__, default=0)
        return cls(sorted(set(edges)), task_rows, _EXTENSIONS[commonest])

    def _tasks(self, round: int, is_chosen: Array, layout: Layout) -> Iterator[Array]:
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

    def parts(self, round: int, spool: Spool, is_chosen: Array, layout: Layout) -> Iterator[tuple[int, Block]]:
        """Yield the rows of each of a round's parts, with the number of their manifest."""
        return chain.from_iterable(map(spool.select, self._tasks(round, is_chosen, layout)))
