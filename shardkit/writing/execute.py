"""Carry out a plan: give each row its split, make the splits' shards, commit them, and report what was done."""

import time
from dataclasses import astuple, dataclass, field, replace
from itertools import islice

from shardkit.dataset.index import Reject, Run, Shard, rejects_of
from shardkit.errors import FatalRow, Fault, ImageTooLarge, OutputError
from shardkit.runtime.display import counted, human_size, logger
from shardkit.runtime.progress import ProgressBar
from shardkit.runtime.validation import tolerated_rejects
from shardkit.runtime.workers import Pool
from shardkit.sources.rejects import all_bad_rows, listed, place_of
from shardkit.sources.spool import Spool
from shardkit.storage import Store
from shardkit.writing.commit import Output, commit
from shardkit.writing.plan import Plan
from shardkit.writing.resume import SplitProgress
from shardkit.writing.rounds import RejectTally, Rounds, WatchedPool
from shardkit.writing.schedule import Schedule, Trial
from shardkit.writing.splits import Overlap, SplitAssigner
from shardkit.writing.white_level import WhiteLevelSearch


@dataclass(frozen=True)
class Report:
    """`rows == written + rejected + filtered`."""

    out: str
    splits: dict[str, int]  # the samples written to each
    rows: int
    written: int
    rejected: int
    filtered: int
    shards: int
    bytes: int
    reasons: dict[str, int]
    rejects_files: list[str]
    first_rejects: list[Reject]
    mask_values: list[int]
    white_level: float | None  # the value that is white in images of more than 8 bits
    resumed: bool  # work of an earlier attempt was kept
    seconds: float
    unchanged: bool = False  # the dataset had all of this run already
    skipped: int = 0  # those of the filtered rows that an append found stored
    overlaps: list[Overlap] = field(default_factory=list)

    @classmethod
    def of(cls, out: Store, runs: list[Run], shards: list[Shard], started: float) -> "Report":
        reasons = rejects_of(runs)
        return cls(
            out=str(out),
            splits={run.split: run.written for run in runs},
            rows=sum(run.rows for run in runs),
            written=sum(run.written for run in runs),
            rejected=reasons.total(),
            filtered=sum(run.filtered for run in runs),
            shards=len(shards),
            bytes=sum(shard.size for shard in shards),
            reasons=dict(reasons),
            rejects_files=[out.locate(run.rejects_path) for run in runs if run.rejects_file],
            first_rejects=[],
            mask_values=sorted({value for run in runs for value in run.mask_values or ()}),
            white_level=runs[0].settings.get("white_level"),
            resumed=False,
            seconds=round(time.perf_counter() - started, 3) or 0.001,
        )

    def _headline(self) -> str:
        what = f"{counted(self.written, 'sample')} in {counted(self.shards, 'shard')} ({human_size(self.bytes)})"
        where = ", ".join(f"{count:,} in '{name}'" for name, count in self.splits.items())
        where = where if len(self.splits) > 1 else f"split '{next(iter(self.splits))}'"
        if self.unchanged and not self.written:
            return f"Nothing was added to {self.out}."
        if self.unchanged:
            return (
                f"{self.out} already holds this run: {what}, {where}.\n"
                "Nothing was changed; --overwrite would read the images again."
            )
        pace = "resumed" if self.resumed else f"{(self.rows - self.filtered) / self.seconds:,.0f} rows/s"
        return f"Wrote {what} to {self.out}, {where}, in {self.seconds:.1f} s ({pace})."

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.skipped:
            lines.append(f"Skipped {counted(self.skipped, 'row')} that it had already.")
        if self.filtered > self.skipped:
            lines.append(f"Left out {counted(self.filtered - self.skipped, 'row')} on request.")
        if self.mask_values:
            hint = {
                (0, 255): " --mask-threshold 128 would make them 0 and 1.",
                (0,): " All of them are empty; if they were 0 and 1, leave out --mask-threshold.",
            }.get(tuple(self.mask_values), "")
            lines.append(f"The masks have the values {', '.join(map(str, self.mask_values))}.{hint}")
        if self.white_level:
            lines.append(f"In images of more than 8 bits, {self.white_level} is white.")
        for split, rows, example in map(astuple, self.overlaps):
            lines.append(f"Split '{split}' also has the images of {counted(rows, 'row')}, such as {example}")
        if self.rejected:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
            lines.append(f"Rejected {self.rejected:,} of {counted(self.rows, 'row')}: {reasons}.")
            lines += [f"  {reject}" for reject in self.first_rejects]
            lines.append(f"The whole list is in {' and '.join(self.rejects_files)}")
        return "\n".join(lines)


def _tolerated(plan: Plan, assigned: SplitAssigner) -> int:
    tolerated = tolerated_rejects(plan.settings.max_bad, assigned.count)
    if not assigned.skipped:
        return min(tolerated, assigned.count - 1)
    # A grown manifest still has the rows that were rejected before.
    return tolerated + rejects_of(run for run in plan.base.runs if run.split in plan.settings.splits).total()


def _make_shards(
    plan: Plan, spool: Spool, pool: Pool, assigned: SplitAssigner, splits: list[SplitProgress], was_begun: bool
) -> bool:
    """Bring each split's progress to its end. Say whether work from before this call of `write` was kept."""
    settings = plan.settings
    trial = Trial(spool, assigned.is_chosen, plan.base.schema, settings.recipe)
    for progress in splits:
        progress.start(Schedule.of(progress.rows, settings.layout, trial), settings.recipe, spool, trial.fetchers)
    shards, parts = [shard for one in splits for shard in one.shards], sum(len(one.parts) for one in splits)
    is_resumed = was_begun and any(one.groups or one.parts for one in splits)
    if is_resumed:
        written, checked = counted(len(shards), "shard"), counted(parts, "group")
        logger.info("Resuming, with %s written and %s of images checked", written, checked)
    bad = all_bad_rows(one.bad for one in splits)
    done = len(bad) + sum(shard.count for shard in shards)
    pool.start_if_worthwhile((assigned.count - done) * trial.seconds_per_row)
    # Leaving `pool` stops its workers, so that none writes on after a failure. It can start again.
    with pool, ProgressBar("Writing", settings.quiet, assigned.count, done) as bar, WatchedPool(pool, spool) as watched:
        tally = RejectTally(spool, _tolerated(plan, assigned), bad, bar)
        for progress in splits:
            if progress.rows.count:
                Rounds(progress, spool, trial.fetchers, watched, tally).run()
    return is_resumed


def execute(plan: Plan, spool: Spool, output: Output, pool: Pool, started: float) -> Report:
    settings = plan.settings
    if plan.finished and output.index:
        output.confirm_finished(settings.splits, plan.fingerprint)
        shards = [shard for split in settings.splits for shard in output.index.shards(split)]
        report = Report.of(output.store, plan.finished, shards, started)
        return replace(report, resumed=True, unchanged=not settings.overwrite)

    assigned = SplitAssigner(spool, settings, output.store, plan.base)
    splits = [SplitProgress(plan, output.lease, output.index, rows) for rows in assigned.splits]
    if not assigned.count and not assigned.skipped:
        raise OutputError("every row is left out on request, so there is nothing to write")
    was_begun = any(progress.saved for progress in splits)

    search = WhiteLevelSearch(spool, plan, assigned.is_chosen, pool)
    if any(progress.saved and progress.saved.white_level for progress in splits):
        search.find_level()  # images may have been mended since it was found
    while True:  # a second time if a deep image turns up, for which the run has no white level yet
        recipe = replace(settings.recipe, white=search.start._replace(value=search.level))
        plan = plan._replace(settings=replace(settings, recipe=recipe))
        try:
            is_resumed = _make_shards(plan, spool, pool, assigned, splits, was_begun)
            break
        except FatalRow as error:
            position, fault = error.position, error.fault  # the error, which may hold a huge image, is dropped
        if fault is Fault.OUT_OF_MEMORY:
            raise ImageTooLarge.at(place_of(spool, position))
        search.fit(position)
        splits = [SplitProgress(plan, output.lease, output.index, rows) for rows in assigned.splits]

    runs, has_added = commit(plan, spool, output, splits)
    return replace(
        Report.of(output.store, runs, [shard for progress in splits for shard in progress.shards], started),
        first_rejects=list(islice(listed(spool, all_bad_rows(one.bad for one in splits), plan.first_row), 5)),
        resumed=is_resumed,
        unchanged=not has_added,
        skipped=assigned.skipped,
        overlaps=list(assigned.overlaps.values()),
    )
