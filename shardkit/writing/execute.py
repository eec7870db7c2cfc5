"""Carry out a plan: give each row its split, make the splits' shards, and commit them."""

import logging
from dataclasses import replace
from itertools import islice

from shardkit.dataset.index import rejects_of
from shardkit.errors import FatalRow, Fault, ImageTooLarge, OutputError
from shardkit.runtime.display import counted
from shardkit.runtime.pool import Pool
from shardkit.runtime.progress import ProgressBar
from shardkit.runtime.validation import tolerated_rejects
from shardkit.sources.rejects import all_bad_rows, listed, place_of
from shardkit.sources.spool import Spool
from shardkit.writing.commit import Output, commit
from shardkit.writing.plan import Plan
from shardkit.writing.report import Report
from shardkit.writing.resume import SplitProgress
from shardkit.writing.rounds import RejectTally, Rounds, WatchedPool
from shardkit.writing.schedule import Schedule
from shardkit.writing.splits import SplitAssigner
from shardkit.writing.trial import Trial, try_rows
from shardkit.writing.white_level import WhiteLevelSearch, starting_level

logger = logging.getLogger("shardkit")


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
    trial = try_rows(spool, assigned.is_chosen, plan.base.schema, settings.recipe) if assigned.count else Trial()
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
        return replace(
            Report.of(output.store, plan.finished, shards, started), resumed=True, unchanged=not settings.overwrite
        )

    assigned = SplitAssigner(spool, settings, output.store, plan.base)
    splits = [SplitProgress(plan, output.lease, output.index, rows) for rows in assigned.splits]
    if not assigned.count and not assigned.skipped:
        raise OutputError("every row is left out on request, so there is nothing to write")
    was_begun = any(progress.saved for progress in splits)

    white = starting_level(settings.recipe.white, plan.base, [one.manifest for one in spool.manifests])
    search = WhiteLevelSearch(spool, plan.base.schema, assigned.is_chosen, pool, settings.quiet, white.value)
    if any(progress.saved and progress.saved.white_level for progress in splits):
        search.find_level()  # images may have been mended since it was found
    while True:  # a second time if a deep image turns up, for which the run has no white level yet
        recipe = replace(settings.recipe, white=white._replace(value=search.level))
        plan = plan._replace(settings=replace(settings, recipe=recipe))
        try:
            is_resumed = _make_shards(plan, spool, pool, assigned, splits, was_begun)
            break
        except FatalRow as error:
            position, fault = error.position, error.fault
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
