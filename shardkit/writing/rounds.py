"""Drive the rounds: encode one while the one before is gathered."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from shardkit.arrays import Array
from shardkit.progress import Bar
from shardkit.writing.attempt import Attempt
from shardkit.writing.cutting import Assignment, Cutter, part_name
from shardkit.writing.gather import REJECT, Finished, gather
from shardkit.writing.job import KEY_END, count_below, order_keys, shard_name
from shardkit.writing.parts import encode
from shardkit.writing.rejects import too_many
from shardkit.writing.shares import Share
from shardkit.writing.source import Source
from shardkit.writing.spool import Spool
from shardkit.writing.waiting import Waiting
from shardkit.writing.workers import Task


def rejects_of(chain: list[Finished]) -> Array:
    return np.concatenate([np.empty(0, REJECT), *(finished.rejects for finished in chain)])


def _interleaved(gathers: Iterator[Task], encodes: Iterator[Task]) -> Iterator[Task]:
    """Start the long tasks early, but not all at once: together they would only wait for the disk."""
    for task in gathers:
        yield task
        yield from islice(encodes, 3)
    yield from encodes


class Tally:
    """Shows progress over all splits of a run, and stops it when rejects pass the limit."""

    def __init__(self, spool: Spool, tolerated: int, rejects: Array, bar: Bar) -> None:
        self._spool, self._tolerated, self._bar = spool, tolerated, bar
        self._rejects, self._rejected = list[Array](), 0
        self.add(0, rejects)

    def add(self, rows: int, rejects: Array) -> None:
        if len(rejects):
            self._rejects.append(rejects)
            self._rejected += len(rejects)
            self._bar.note = f"{self._rejected:,} rejected"
        self._bar.update(rows)
        if self._rejected > self._tolerated:
            raise too_many(self._spool, np.concatenate(self._rejects), self._tolerated)


@dataclass
class Rounds:
    waiting: Waiting
    attempt: Attempt
    share: Share
    spool: Spool
    sources: list[Source]
    tally: Tally

    def __post_init__(self) -> None:
        self.job, self.plan, self.chain = self.attempt.job, self.attempt.plan, self.attempt.chain
        self._start = self._cursor
        self._early: dict[int, Finished] = {}  # finished before their turn, by first shard
        self._swept = 0  # rounds whose files are removed

    @property
    def _cursor(self) -> int:
        """Every row with a key below this is in a finished shard or a finished list of rejects."""
        return self.chain[-1].end if self.chain else 0

    @property
    def _next_shard(self) -> int:
        return self.chain[-1].first_shard + len(self.chain[-1].shards) if self.chain else 0

    def _encodes(self, round: int) -> Iterator[Task]:
        tasks = self.plan.tasks(round, self.share.is_chosen, self.job.layout)
        for number, selection in enumerate(selection for rows in tasks for selection in self.spool.select(rows)):
            name = part_name(round, number)
            source = self.sources[selection.source]
            self.waiting.expect(
                number, f"storage, reading {source.shards.store if source.shards else source.root}", selection.source
            )
            yield number, encode, (self.job, source, selection, self.job.work(name), name in self.attempt.parts)

    def _gather(self, assignment: Assignment) -> Task:
        job = self.job
        name = shard_name(job.split, job.first_shard + assignment.first_shard, job.layout.format)
        self.waiting.expect(name, f"storage, writing {job.out.locate(name)}")
        return name, gather, (job, assignment)

    def _tally(self, receipt: Array) -> None:
        if self._start:
            receipt = receipt[count_below(order_keys(receipt["row"], self.job.layout), self._start) :]
        rejects = receipt[receipt["fault"] > 0][["row", "fault"]].astype(REJECT)
        self.tally.add(len(receipt), rejects)

    def _record(self, finished: Finished) -> None:
        self._early[finished.first_shard] = finished
        while self._next_shard in self._early:
            self.chain.append(self._early.pop(self._next_shard))
        spent = [
            round
            for round in range(self._swept, len(self.plan.edges) - 1)
            if self.plan.edges[round + 1] <= self._cursor
        ]
        if spent:
            prefixes = tuple(f"round{round}-" for round in spent)
            names = [name for name in self.job.out.list(self.job.work("")) if name.startswith(prefixes)]
            self.job.out.remove([self.job.work(name) for name in names if name.endswith((".part", ".order"))])
            self._swept = spent[-1] + 1

    def _phase(self, assignments: list[Assignment], encodes: Iterator[Task]) -> dict[int, Array]:
        """Run tasks to their end. Return the receipts by part number."""
        receipts = {}
        with closing(self.waiting.results(_interleaved(map(self._gather, assignments), encodes))) as results:
            for number, result in results:
                if isinstance(result, Finished):
                    self._record(result)
                else:
                    receipts[number] = result
                    self._tally(result)
        return receipts

    def run(self) -> None:
        if self._cursor == KEY_END:
            return
        cutter, ready = Cutter(self.job, self._next_shard), list[Assignment]()
        for round, (low, high) in enumerate(zip(self.plan.edges, self.plan.edges[1:], strict=False)):
            if high > self._start:
                ready = list(cutter.feed(round, self._phase(ready, self._encodes(round)), max(low, self._start), high))
        self._phase([*ready, cutter.finish()], iter(()))
