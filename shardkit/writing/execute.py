"""Carry out a plan: give each row its split, make the splits' shards, commit them, and report what was done."""

from dataclasses import replace
from itertools import islice

import numpy as np

from shardkit.dataset.index import rejects_of
from shardkit.errors import FatalRow, Fault, ImageTooLarge, OutputError
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import counted, logger
from shardkit.runtime.progress import ProgressBar
from shardkit.runtime.validation import tolerated_rejects
from shardkit.runtime.workers import Pool
from shardkit.sources.rejects import all_bad_rows, listed, place_of, rejects_among
from shardkit.sources.spool import Spool
from shardkit.writing.commit import commit
from shardkit.writing.compare import Comparison
from shardkit.writing.output import Output
from shardkit.writing.plan import Plan
from shardkit.writing.report import Report
from shardkit.writing.resume import SplitProgress
from shardkit.writing.rounds import RejectTally, Rounds, WatchedPool
from shardkit.writing.schedule import Trial
from shardkit.writing.screen import Screens
from shardkit.writing.splits import SplitAssigner
from shardkit.writing.white_level import WhiteLevelSearch


def _tally(plan: Plan, spool: Spool, assigned: SplitAssigner, bar: ProgressBar) -> RejectTally:
    tolerated = tolerated_rejects(plan.settings.max_bad, assigned.count)
    if_grown = tolerated + rejects_of(run for run in plan.base.runs if run.split in plan.settings.splits).total()
    return RejectTally(spool, if_grown if assigned.skipped else min(tolerated, assigned.count - 1), if_grown, bar)


def _trials(plan: Plan, spool: Spool, assigned: SplitAssigner) -> dict[Recipe, Trial]:
    """Try a few images for each way in which the run stores them. Nearly every run has one."""
    is_chosen: dict[Recipe, Array] = {}
    for rows in assigned.splits:
        recipe = plan.settings.by_split[rows.split].recipe
        is_chosen[recipe] = is_chosen[recipe] | rows.is_chosen if recipe in is_chosen else rows.is_chosen
    return {recipe: Trial(spool, own, plan.base.schema, recipe) for recipe, own in is_chosen.items()}


def _make_shards(
    plan: Plan, spool: Spool, pool: Pool, assigned: SplitAssigner, splits: list[SplitProgress], was_begun: bool
) -> bool:
    """Bring each split's progress to its end. Say whether work from before this call of `write` was kept."""
    settings, trials, screens = plan.settings, _trials(plan, spool, assigned), Screens(plan, splits[0].job.out)
    splits, unfinished = screens.in_order(splits), set[str]()
    for progress in splits:
        split = progress.job.split
        recipe = settings.by_split[split].recipe
        progress.start(trials[recipe], recipe, spool, keeps_shards=unfinished.isdisjoint(screens.other_sides(split)))
        if not progress.is_finished:
            unfinished.add(split)
    shards, parts = [shard for one in splits for shard in one.shards], sum(len(one.parts) for one in splits)
    is_resumed = was_begun and any(one.groups or one.parts for one in splits)
    if is_resumed:
        written, checked = counted(len(shards), "shard"), counted(parts, "group")
        logger.info("Resuming, with %s written and %s of images checked", written, checked)
    bad = all_bad_rows(one.bad for one in splits)
    done = len(bad) + sum(shard.count for shard in shards)
    pool.start_if_worthwhile((assigned.count - done) * max(trial.seconds_per_row for trial in trials.values()))
    # Leaving `pool` stops its workers, so that none writes on after a failure. It can start again.
    with pool, ProgressBar("Writing", settings.quiet, assigned.count, done) as bar, WatchedPool(pool, spool) as watched:
        tally = _tally(plan, spool, assigned, bar)
        tally.add(0, bad)
        for turn, progress in enumerate(splits):
            if not progress.is_finished:
                Rounds(progress, spool, screens.of(progress.job.split, splits[:turn]), watched, tally).run()
    return is_resumed


def execute(plan: Plan, spool: Spool, row_splits: Array, output: Output, pool: Pool, started: float) -> Report:
    settings = plan.settings
    if plan.finished and output.index:
        output.confirm_finished(settings.splits, plan.fingerprint)
        shards = [shard for split in settings.splits for shard in output.index.shards(split)]
        report = Report.of(output.store, spool, plan.base.schema, plan.finished, shards, started)
        has_grown = not output.holds_only(settings.splits, plan.fingerprint)
        return replace(report, resumed=True, unchanged=True, has_grown=has_grown)

    assigned = SplitAssigner(spool, plan, row_splits, output.store)
    splits = [SplitProgress(plan, output.lease, output.index, rows) for rows in assigned.splits]
    if not assigned.count and not assigned.skipped:
        raise OutputError("every row is left out on request, so there is nothing to write")
    was_begun = any(progress.saved for progress in splits)

    search = WhiteLevelSearch(spool, plan, assigned.is_chosen, pool)
    if any(progress.saved and progress.saved.white_level for progress in splits):
        search.find_level()  # images may have been mended since it was found
    while True:  # a second time if a deep image turns up, for which the run has no white level yet
        plan = plan._replace(settings=settings.with_white(search.start._replace(value=search.level)))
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
    bad, written = all_bad_rows(one.bad for one in splits), [run.split for run in runs if run.written]
    shards = [shard for progress in splits for shard in progress.shards]
    comparison = Comparison(output.store, output.index or plan.base, written, settings.quiet)
    return replace(
        Report.of(output.store, spool, plan.base.schema, runs, shards, started),
        first_rejects=list(islice(listed(spool, rejects_among(bad), plan.first_row), 5)),
        resumed=is_resumed,
        unchanged=not has_added,
        skipped=assigned.skipped + int(np.count_nonzero(bad["fault"] == Fault.STORED)),
        overlaps=comparison.overlaps,
        conflicts=comparison.conflicts,
    )
