"""One run, from spooled rows to committed splits."""

import hashlib
import json
import logging
import time
from dataclasses import replace
from itertools import islice

import numpy as np

from shardkit import __version__, progress, sidecar
from shardkit.arrays import Array
from shardkit.catalog import Index, Run, Shard, Split
from shardkit.errors import FatalRow, Fault, ImageTooLarge, OutputError, UsageError
from shardkit.images import CHECK_VERSION
from shardkit.images.depth import WhiteLevel
from shardkit.images.mask_rule import MaskRule
from shardkit.options import tolerated_rejects
from shardkit.storage import PRIVATE
from shardkit.text import counted
from shardkit.writing import rejects, vocabulary, white_level
from shardkit.writing.attempt import Attempt
from shardkit.writing.gather import REJECT
from shardkit.writing.job import Job
from shardkit.writing.output import Output
from shardkit.writing.plan import Plan
from shardkit.writing.report import Report
from shardkit.writing.rounds import Rounds, Tally, rejects_of
from shardkit.writing.settings import Settings, noted
from shardkit.writing.shares import Division, Share
from shardkit.writing.spool import Spool
from shardkit.writing.trial import Trial, try_rows
from shardkit.writing.waiting import Waiting
from shardkit.writing.workers import Pool

logger = logging.getLogger("shardkit")


class Writer:
    def __init__(self, output: Output, spool: Spool, settings: Settings, pool: Pool, started: float) -> None:
        self._output, self._spool, self._settings, self._pool, self._started = output, spool, settings, pool, started
        self._out = output.lease.store
        self._manifests = [
            {"name": one.name, "sha256": one.input.sha256, "dialect": one.dialect, "rows": rows}
            for one, rows in zip(spool.manifests, np.diff(spool.starts).tolist(), strict=True)
        ]
        self._is_in_place = any(one.stored and one.name == str(self._out) for one in spool.manifests)
        self._fingerprint = ""
        self._is_resumed = False

    def write(self, start: Index | None) -> Report:
        """`start` is the index whose ids must stay."""
        settings, spool, old = self._settings, self._spool, self._output.index
        index = vocabulary.extended(start, spool.manifests)
        if settings.recipe.mask_rule != MaskRule() and (index.labels != "mask" or self._is_in_place):
            raise UsageError("--mask-threshold and --mask-map need masks, and an OUT other than their source")
        kinds = [(one.input.sha256, one.census.kind) for one in spool.manifests]
        inputs = [settings.describe(), kinds, spool.origins, spool.digest.hexdigest(), spool.charset]
        self._fingerprint = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
        taken = [split for split in settings.splits if old and split in old.splits and not settings.append]
        copied = {name for one in spool.manifests if one.stored for name in one.stored.counts}
        if self._is_in_place and (lost := sorted(set(taken) - copied)):
            raise UsageError(f"this would replace split '{lost[0]}' without copying its samples. Leave out --split.")
        if old and taken:
            same = [run for run in old.runs if run.fingerprint == self._fingerprint]
            is_whole = [run.split for run in same] == settings.splits
            if is_whole and (not settings.overwrite or self._output.swapped == settings.splits):
                self._output.confirm_finished(settings.splits, self._fingerprint)
                shards = {run.split: old.shards(run.split) for run in same}
                return replace(
                    self._report(same, shards, np.empty(0, REJECT)), resumed=True, unchanged=not settings.overwrite
                )
            if not settings.overwrite:
                raise OutputError(
                    f"{self._out} already has a split '{taken[0]}', from other manifests, roots or options. "
                    "Give --append to add to it, --overwrite to replace it, or another --split or folder."
                )
        return self._build(index, staged=bool(taken))

    def _job(self, index: Index, split: str, staged: bool) -> Job:
        # A dataset that is rewritten in place keeps its rows' numbers, which no other split has.
        keeps_rows = self._is_in_place and len(self._spool.manifests) == 1 and not self._settings.append
        return Job(
            lease=self._output.lease,
            split=split,
            layout=self._settings.layout,
            recipe=self._settings.recipe,
            image_extension=index.splits[split].image_extension if split in index.splits else "",
            first_row=0 if keeps_rows else index.next_row,
            first_shard=len(index.shards(split)),
            labels=index.labels,
            classes=None if index.classes is None else {name: number for number, name in enumerate(index.classes)},
            staged=staged,
        )

    def _tolerated(self, index: Index, division: Division) -> int:
        tolerated = tolerated_rejects(self._settings.max_bad, division.count)
        if not division.skipped:
            return min(tolerated, division.count - 1)
        # A grown manifest still has the rows that were rejected before.
        return tolerated + sum(sum(run.rejects.values()) for run in index.runs if run.split in self._settings.splits)

    def _attempts(self, index: Index, staged: bool) -> list[Attempt]:
        identity = {
            "fingerprint": self._fingerprint,
            "staged": staged,
            "context": [__version__, index.next_row, index.classes, CHECK_VERSION],
        }
        jobs = [self._job(index, split, staged) for split in self._settings.splits]
        return [Attempt(self._output, job, identity, self._settings) for job in jobs]

    def _use_white_level(self, white: WhiteLevel) -> None:
        self._settings = replace(self._settings, recipe=replace(self._settings.recipe, white=white))

    def _build(self, index: Index, staged: bool) -> Report:
        settings, spool = self._settings, self._spool
        division = Division(spool, settings.splits, settings.holdout, self._out, index if index.splits else None)
        attempts = self._attempts(index, staged)
        if not division.count and not division.skipped:
            raise OutputError("every row is left out on request, so there is nothing to write")
        was_begun = any(attempt.was_begun for attempt in attempts)
        white = white_level.starting_from(settings.recipe.white, index, spool.manifests)
        survey = white_level.Survey(spool, division.is_chosen, self._pool, settings.quiet, white.value)
        if any(attempt.white_level for attempt in attempts):  # images may have been mended since it was found
            survey.find_level()
        while True:
            self._use_white_level(white._replace(value=survey.level))
            try:
                self._make_shards(index, division, attempts, was_begun)
                break
            except FatalRow as error:
                row, fault = error.row, error.fault
            if fault is Fault.OUT_OF_MEMORY:
                raise ImageTooLarge.at(rejects.place_of(spool, row))
            survey.fit(row)
            attempts = self._attempts(index, staged)
        report = self._commit(index, attempts, division.shares)
        return replace(report, skipped=division.skipped, overlaps=list(division.overlaps.values()))

    def _make_shards(self, index: Index, division: Division, attempts: list[Attempt], was_begun: bool) -> None:
        settings, spool, rows = self._settings, self._spool, division.count
        trial = try_rows(spool, division.is_chosen, settings.recipe) if rows else Trial([])
        for attempt, share in zip(attempts, division.shares, strict=True):
            attempt.start(Plan.of(share, settings.layout, trial), settings.recipe, spool, trial.sources)
        self._is_resumed = was_begun and any(attempt.chain or attempt.parts for attempt in attempts)
        chains = [finished for attempt in attempts for finished in attempt.chain]
        if self._is_resumed:
            shards = counted(sum(len(one.shards) for one in chains), "shard")
            parts = counted(sum(len(attempt.parts) for attempt in attempts), "group")
            logger.info("Resuming, with %s written and %s of images checked", shards, parts)
        done = sum(len(one.rejects) + sum(shard.count for shard in one.shards) for one in chains)
        self._pool.start_if_worthwhile((rows - done) * trial.seconds_per_row)
        with (
            self._pool,
            progress.Bar("Writing", settings.quiet, rows, done) as bar,
            Waiting(self._pool, spool.manifests) as waiting,
        ):
            tally = Tally(spool, self._tolerated(index, division), rejects_of(chains), bar)
            for attempt, share in zip(attempts, division.shares, strict=True):
                if share.count:
                    Rounds(waiting, attempt, share, spool, trial.sources, tally).run()

    def _run(self, attempt: Attempt, share: Share, bad: Array, earlier: int) -> Run:
        job, spool = attempt.job, self._spool
        written = sum(shard.count for shard in attempt.shards)
        assert written + len(bad) == share.count, "rows were lost or repeated"
        return Run(
            fingerprint=self._fingerprint,
            split=job.split,
            settings=noted(self._settings, job.split, spool.manifests),
            manifests=self._manifests,
            roots=[[job.first_row + origin.first_row, *origin[1:]] for origin in spool.origins],
            first_row=job.first_row,
            end_row=job.first_row + spool.end,
            rows=share.count + share.filtered,
            written=written,
            filtered=share.filtered,
            rejects=rejects.by_reason(bad),
            rejects_file=rejects.file_name(job.split, earlier) if len(bad) else None,
            mask_values=self._mask_values(attempt) if job.labels == "mask" else None,
        )

    def _mask_values(self, attempt: Attempt) -> list[int]:
        files = (self._out.get(attempt.job.place(shard.sidecar)) or b"" for shard in attempt.shards)
        counts = sum((sidecar.mask_values(sidecar.parse(data)) for data in files), np.zeros(256))
        values: list[int] = np.flatnonzero(counts).tolist()
        return values

    def _commit(self, index: Index, attempts: list[Attempt], shares: list[Share]) -> Report:
        runs, splits = [], dict(index.splits)
        for attempt, share in zip(attempts, shares, strict=True):
            job, earlier = attempt.job, sum(run.split == share.split for run in index.runs)
            runs.append(self._run(attempt, share, rejects_of(attempt.chain), earlier))
            if attempt.shards:
                splits[job.split] = Split(
                    job.layout.format, job.image_extension, index.shards(job.split) + attempt.shards
                )
        bad = rejects_of([finished for attempt in attempts for finished in attempt.chain])
        shards = {attempt.job.split: attempt.shards for attempt in attempts}
        is_repeat = any(run.fingerprint == self._fingerprint for run in index.runs)
        if splits == index.splits and (is_repeat or not len(bad)):  # an append with nothing new
            self._output.discard_work(self._settings.splits)
            listed = {run.split: run.rejects_file for run in index.runs if run.fingerprint == self._fingerprint}
            runs = [replace(run, rejects_file=listed.get(run.split)) for run in runs]
            return replace(self._report(runs, shards, bad), unchanged=True)
        for attempt, run in zip(attempts, runs, strict=True):
            if run.rejects_file:
                with self._out.create(attempt.job.place(f"{PRIVATE}/{run.rejects_file}")) as file:
                    rejects.write_list(file, rejects.listed(self._spool, rejects_of(attempt.chain), run.first_row))
        self._output.commit(
            replace(index, splits=splits, runs=index.runs + runs), self._settings.splits, attempts[0].job.staged
        )
        return self._report(runs, shards, bad)

    def _report(self, runs: list[Run], shards: dict[str, list[Shard]], bad: Array) -> Report:
        first = list(islice(rejects.listed(self._spool, bad, runs[0].first_row), 5))
        return Report.of(self._out, runs, shards, first, self._is_resumed, time.perf_counter() - self._started)
