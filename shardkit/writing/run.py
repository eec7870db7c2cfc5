"""One run, from spooled rows to a committed split."""

import hashlib
import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from shardkit import __version__, progress
from shardkit.arrays import Array
from shardkit.errors import OutputError
from shardkit.images import Recipe
from shardkit.index import Index, Run, Split
from shardkit.options import Layout, tolerated_rejects
from shardkit.storage import PRIVATE
from shardkit.storage.lease import Lease
from shardkit.writing import rejects, vocabulary
from shardkit.writing.gather import REJECT, Finished
from shardkit.writing.job import Job
from shardkit.writing.output import Output, rejects_name
from shardkit.writing.parts import any_is_good
from shardkit.writing.plan import Plan, Trial, try_rows
from shardkit.writing.report import Report
from shardkit.writing.rounds import Rounds, rejects_of
from shardkit.writing.spool import Spool
from shardkit.writing.workers import Pool

logger = logging.getLogger("shardkit")


@dataclass(frozen=True)
class Settings:
    split: str
    layout: Layout
    recipe: Recipe
    labels: str
    encoding: str
    overwrite: bool
    max_bad: int | str | None
    quiet: bool

    def describe(self) -> dict[str, Any]:
        """Return those that change the output's bytes."""
        return self.layout.describe() | asdict(self.recipe) | {"labels": self.labels, "encoding": self.encoding}


class Writer:
    def __init__(self, lease: Lease, spool: Spool, settings: Settings, pool: Pool, started: float) -> None:
        self._lease, self._out, self._spool, self._settings, self._started = (
            lease,
            lease.store,
            spool,
            settings,
            started,
        )
        self._pool = pool
        self._output = Output(lease, settings.split)
        self._manifests = [
            {
                "name": one.name,
                "sha256": one.digest.hexdigest(),
                "root": str(one.root),
                "dialect": one.dialect,
                "rows": rows,
            }
            for one, rows in zip(spool.manifests, np.diff(spool.starts).tolist(), strict=True)
        ]
        inputs = [settings.describe(), [(one["sha256"], one["root"]) for one in self._manifests]]
        self._fingerprint = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    def write(self) -> Report:
        settings, old = self._settings, self._output.index
        exists = bool(old and settings.split in old.splits)
        if old and exists:
            same = [run for run in old.runs if (run.split, run.fingerprint) == (settings.split, self._fingerprint)]
            if same and (not settings.overwrite or self._output.swapped == settings.split):
                self._output.confirm_finished()
                return self._report(old, same[0], [], resumed=True, unchanged=not settings.overwrite)
            if not settings.overwrite:
                raise OutputError(
                    f"{self._out} already has a split '{settings.split}', from other manifests, roots or options. "
                    "Give --overwrite to replace it, or another --split or folder."
                )
        censuses = [manifest.census for manifest in self._spool.manifests]
        return self._build(vocabulary.extended(old and old.without(settings.split), settings.labels, censuses), exists)

    def _try_rows(self) -> Trial:
        trial = try_rows(self._spool, self._settings.recipe)
        for number, source in enumerate(trial.sources):
            # A manifest with a wrong root has no witness, and without one a missing file cannot be told from an outage.
            start, stop = self._spool.starts[number : number + 2]
            faults = [(row, fault) for row, fault in trial.faults.items() if start <= row < stop]
            if not source.witnesses and (len(faults) < stop - start or not trial.sizes):
                raise rejects.too_many(self._spool, np.array(faults, REJECT), None)
        return trial

    def _still_valid(self, job: Job, trial: Trial, chain: list[Finished]) -> list[Finished]:
        """Cut a chain where a shard has gone, or where a rejected image has been mended since."""
        shards = [(number, shard) for number, finished in enumerate(chain) for shard in finished.shards]
        sizes = self._out.stat([job.place(shard.name) for _, shard in shards])
        chain = chain[: min((shards[at][0] for at, size in sizes if size != shards[at][1].size), default=len(chain))]
        for number, finished in enumerate(chain):
            rows = np.sort(finished.rejects["row"]).astype(np.int64)
            if any(any_is_good(job, trial.sources[some.source], some, rows) for some in self._spool.select(rows)):
                return chain[:number]
        return chain

    def _build(self, index: Index, staged: bool) -> Report:
        settings, spool = self._settings, self._spool
        identity = {
            "fingerprint": self._fingerprint,
            "staged": staged,
            "context": [__version__, index.next_row, index.classes],
        }
        earlier, chain = self._output.earlier_attempt(identity, settings.overwrite)
        trial = self._try_rows()
        plan = earlier or Plan.of(len(spool), settings.layout, trial)
        classes = None if index.classes is None else {name: number for number, name in enumerate(index.classes)}
        job = Job(
            self._lease,
            settings.split,
            settings.layout,
            settings.recipe,
            plan.image_extension,
            index.next_row,
            index.labels,
            classes,
            staged,
        )
        chain = self._still_valid(job, trial, chain)
        parts = self._output.start(identity, plan, chain, earlier is not None, settings.overwrite)
        if resumed := bool(chain or parts):
            logger.info(
                "Resuming, with %d shards and %d parts already done", sum(len(one.shards) for one in chain), len(parts)
            )
        done = sum(len(one.rejects) + sum(shard.count for shard in one.shards) for one in chain)
        self._pool.start_if_worthwhile((len(spool) - done) * trial.seconds_per_row)
        with self._pool, progress.bar("Writing", settings.quiet, len(spool), done) as bar:

            def advance(rows: int, rejected: int) -> None:
                bar.set_postfix_str(f"{rejected:,} rejected" if rejected else "", refresh=False)
                bar.update(rows)

            tolerated = min(tolerated_rejects(settings.max_bad, len(spool)), len(spool) - 1)
            Rounds(self._pool, job, plan, spool, trial.sources, chain, parts, tolerated, advance).run()
        return self._commit(job, index, chain, resumed)

    def _commit(self, job: Job, index: Index, chain: list[Finished], resumed: bool) -> Report:
        bad = rejects_of(chain)
        split = Split(job.layout.format, job.image_extension, [shard for one in chain for shard in one.shards])
        assert split.count + len(bad) == len(self._spool), "rows were lost or repeated"
        run = Run(
            fingerprint=self._fingerprint,
            split=job.split,
            settings=self._settings.describe(),
            manifests=self._manifests,
            first_row=job.first_row,
            rows=len(self._spool),
            written=split.count,
            filtered=0,
            rejects=rejects.by_reason(bad),
            rejects_file=self._list_rejects(job, bad),
        )
        index = replace(index, splits=index.splits | {job.split: split}, runs=[*index.runs, run])
        self._output.commit(index, job.staged)
        first = list(islice(rejects.listed(self._spool, bad, job.first_row), 5))
        return self._report(index, run, first, resumed=resumed, unchanged=False)

    def _list_rejects(self, job: Job, bad: Array) -> str | None:
        if not len(bad):
            return None
        with self._out.create(job.place(f"{PRIVATE}/{rejects_name(job.split)}")) as file:
            rejects.write_list(file, rejects.listed(self._spool, bad, job.first_row))
        return rejects_name(job.split)

    def _report(self, index: Index, run: Run, first: list[rejects.Reject], *, resumed: bool, unchanged: bool) -> Report:
        shards = index.splits[run.split].shards
        return Report(
            out=str(self._out),
            split=run.split,
            rows=run.rows,
            written=run.written,
            rejected=sum(run.rejects.values()),
            filtered=run.filtered,
            shards=len(shards),
            bytes=sum(shard.size for shard in shards),
            reasons=run.rejects,
            rejects_file=run.rejects_file and self._out.locate(f"{PRIVATE}/{run.rejects_file}"),
            first_rejects=first,
            resumed=resumed,
            unchanged=unchanged,
            seconds=round(time.perf_counter() - self._started, 3) or 0.001,
        )
