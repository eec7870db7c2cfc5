"""Drive a split's rounds: encode the parts of one, while those of the one before are gathered into shards."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardkit.dataset.index import shard_name
from shardkit.errors import COPIES, Fault
from shardkit.runtime import machine
from shardkit.runtime.arrays import Array
from shardkit.runtime.progress import ProgressBar, Watchdog, doctor_command, stall_seconds
from shardkit.runtime.workers import Call, Pool
from shardkit.sources.rejects import all_bad_rows, bad_rows, rejects_among, too_many
from shardkit.sources.spool import Spool
from shardkit.writing.gather import Cutter, FinishedGroup, ShardGroup, gather, part_name
from shardkit.writing.parts import encode
from shardkit.writing.plan import count_below, order_keys
from shardkit.writing.resume import SplitProgress
from shardkit.writing.screen import Screen


class TaskTag(NamedTuple):
    doing: str  # what a stall would be waiting for
    manifest: int = 0
    part: int = 0


Task = tuple[TaskTag, Call]


class WatchedPool(Watchdog):
    """Runs tasks, and says what it is waiting for when none has finished for a while."""

    def __init__(self, pool: Pool, spool: Spool) -> None:
        seconds = 5 * stall_seconds()  # a task has thousands of rows, so it may take longer than a batch
        super().__init__(self._explain_stall, seconds, least=0.9 * seconds)
        self._pool, self._spool = pool, spool
        self._pending: list[TaskTag] = []

    def _noted(self, task: Task) -> Task:
        self._pending.append(task[0])
        return task

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[TaskTag, Any]]:
        self.begin_wait()
        for tag, result in self._pool.run(map(self._noted, tasks)):
            self._pending.remove(tag)
            self.begin_wait()
            yield tag, result
        self.end_wait()

    def _explain_stall(self) -> str:
        doing, number, _ = next(iter(self._pending), TaskTag("its workers"))
        own, others = machine.measure(0.5, self._pool.pids)
        if own > 0.5 * (len(self._pool.pids) or 1):
            doing = "images to be decoded"
        manifest, root = self._spool.manifests[number].manifest, self._spool.manifests[number].description.root
        options = [] if root.store in (manifest.home, manifest.database) else ["--root", root]
        command = doctor_command(manifest.name, *options)
        return f"the write has stalled, waiting for {doing}. {machine.crowding(others)}To see more, run: {command}"


class RejectTally:
    """Shows progress over all splits of a run, and stops it when rejects pass the limit."""

    def __init__(self, spool: Spool, tolerated: int, tolerated_if_grown: int, bar: ProgressBar) -> None:
        """A manifest that turns out to have stored rows has grown, and so has the rows that were rejected before."""
        self._spool, self._tolerated, self._tolerated_if_grown, self._bar = spool, tolerated, tolerated_if_grown, bar
        self._bad, self._rejected = list[Array](), 0

    def add(self, rows: int, bad: Array) -> None:
        if Fault.STORED in bad["fault"]:
            self._tolerated = self._tolerated_if_grown
        if len(rejects := rejects_among(bad)):
            self._bad.append(rejects)
            self._rejected += len(rejects)
            self._bar.note = f"{self._rejected:,} rejected"
        self._bar.update(rows)
        if self._rejected > self._tolerated:
            raise too_many(self._spool, all_bad_rows(self._bad), self._tolerated)


def _spread_out(gathers: Iterator[Task], encodes: Iterator[Task]) -> Iterator[Task]:
    """Start the long tasks early, but not all at once: together they would only wait for the disk."""
    for task in gathers:
        yield task
        yield from islice(encodes, 3)
    yield from encodes


class Rounds:
    def __init__(
        self, progress: SplitProgress, spool: Spool, screen: Screen, pool: WatchedPool, tally: RejectTally
    ) -> None:
        self._progress, self._spool, self._screen, self._pool, self._tally = progress, spool, screen, pool, tally
        self._job, self._edges = progress.job, progress.schedule.edges
        self._first_key = progress.next_key  # an earlier attempt has finished the rows below it
        self._early: dict[int, FinishedGroup] = {}  # finished before their turn, by first shard
        self._removed = 0  # rounds whose files are gone

    def _encode_tasks(self, round: int) -> Iterator[Task]:
        job, progress = self._job, self._progress
        parts = progress.schedule.parts(round, self._spool, progress.rows.is_chosen, job.layout)
        for part, (number, block) in enumerate(parts):
            name, fetcher = part_name(round, part), progress.fetchers[number]
            doing = f"storage, reading {fetcher.reader.store if fetcher.reader else fetcher.root}"
            stamps = progress.stamps[block.numbers["position"]] if name in progress.parts else None
            call = partial(encode, job, fetcher, block, job.work(name), stamps)
            yield TaskTag(doing, number, part), call

    def _gather_task(self, group: ShardGroup) -> Task:
        job = self._job
        name = shard_name(job.split, job.first_shard + group.first_shard, job.layout.format)
        return TaskTag(f"storage, writing {job.out.locate(name)}"), partial(gather, job, group)

    def _note(self, finished: FinishedGroup) -> None:
        """Add a group to the progress, and remove the files of the rounds that are then wholly in shards."""
        self._early[finished.first_shard] = finished
        self._progress.extend(self._early)
        spent, out = bisect(self._edges, self._progress.next_key) - 1, self._job.out
        if prefixes := tuple(f"round{round}-" for round in range(self._removed, spent)):
            out.remove([self._job.work(name) for name in out.list(self._job.work("")) if name.startswith(prefixes)])
            self._removed = spent

    def _run_tasks(self, groups: list[ShardGroup], round: int | None) -> dict[int, Array]:
        """Gather some groups while a round is encoded. Return its items by part number."""
        job, items = self._job, {}
        encodes = iter(()) if round is None else self._encode_tasks(round)
        for tag, result in self._pool.run(_spread_out(map(self._gather_task, groups), encodes)):
            if isinstance(result, FinishedGroup):
                self._note(result)
                continue
            items[tag.part] = own = self._screen.applied(result)
            earlier = count_below(order_keys(own["position"], job.layout), self._first_key)
            self._tally.add(len(own) - earlier, bad_rows(own[earlier:]))
            if round is not None and own["fault"].all() and np.isin(own["fault"], COPIES).any():
                job.out.remove([job.work(part_name(round, tag.part))])  # or a root that has moved would fill the disk
        return items

    def run(self) -> None:
        cutter, groups = Cutter(self._job, self._progress.next_shard), list[ShardGroup]()
        for round, (low, high) in enumerate(pairwise(self._edges)):
            if high > self._first_key:
                first_key = max(low, self._first_key)
                groups = cutter.add_round(round, self._run_tasks(groups, round), first_key, high)
        self._run_tasks([*groups, cutter.open_group], None)
