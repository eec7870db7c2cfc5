"""Make a run's shards, its lists of rows and its record part of the dataset."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from shardkit.dataset.index import Index, Reject, Run, Split, rejects_of, write_rejects
from shardkit.errors import Fault
from shardkit.runtime.arrays import Array
from shardkit.sources.rejects import by_reason, listed, rejects_among
from shardkit.sources.spool import Spool, SpooledManifest
from shardkit.storage import PRIVATE
from shardkit.writing.output import Output
from shardkit.writing.plan import Plan
from shardkit.writing.resume import SplitProgress, discard_work


def _copied_runs(plan: Plan, spool: Spool, split: str) -> Iterator[tuple[SpooledManifest, Run]]:
    """Yield the runs that wrote the samples which a split takes over from other datasets."""
    for spooled in spool.manifests:
        if spooled.manifest.dataset and not plan.settings.append:
            yield from ((spooled, run) for run in spooled.manifest.dataset.runs_of(split))


def _copied_list(plan: Plan, spooled: SpooledManifest, name: str | None) -> Iterator[Reject]:
    # A list that has been removed is no reason to lose the copy.
    if name and spooled.manifest.home.exists(f"{PRIVATE}/{name}"):
        with spooled.manifest.home.open(f"{PRIVATE}/{name}") as file, suppress(ValueError):
            for keys in map(json.loads, file):
                yield Reject(**keys | {"row": plan.first_row + spooled.first_row + keys["row"]})


def _on_other_side(bad: Array) -> Array:
    rows: Array = bad[bad["fault"] == Fault.OTHER_SIDE]
    return rows


def _run_of(plan: Plan, spool: Spool, progress: SplitProgress) -> Run:
    job, rows, bad = progress.job, progress.rows, progress.bad
    written = sum(shard.count for shard in progress.shards)
    assert written + len(bad) == rows.count, "rows were lost or repeated"
    rejects, on_other_side = rejects_among(bad), _on_other_side(bad)
    copied = [run for _, run in _copied_runs(plan, spool, job.split)]
    has_rejects = len(rejects) or any(run.rejects_file for run in copied)
    has_left_out = len(on_other_side) or any(run.left_out_file for run in copied)
    return Run(
        fingerprint=plan.fingerprint,
        split=job.split,
        settings=plan.settings.recorded(job.split),
        manifests=[spooled.to_index() for spooled in spool.manifests],
        roots=[[plan.first_row + root.first_row, *root[1:]] for root in spool.roots],
        first_row=plan.first_row,
        end_row=plan.first_row + spool.end_row,
        rows=rows.count + rows.filtered,
        written=written,
        filtered=rows.filtered + len(bad) - len(rejects),
        rejects=by_reason(rejects),
        rejects_file=plan.base.list_name("rejects", job.split) if has_rejects else None,
        mask_values=job.schema.label.run_values(progress.sidecars()),
        on_other_side=len(on_other_side),
        left_out_file=plan.base.list_name("left-out", job.split) if has_left_out else None,
        earlier_rejects=dict(rejects_of(copied)),
    )


def _write_lists(plan: Plan, spool: Spool, progress: SplitProgress, run: Run) -> None:
    job = progress.job
    for key, own in ("rejects_file", rejects_among(progress.bad)), ("left_out_file", _on_other_side(progress.bad)):
        if name := getattr(run, key):
            copied = [_copied_list(plan, one, getattr(old, key)) for one, old in _copied_runs(plan, spool, job.split)]
            with job.out.create(job.place(f"{PRIVATE}/{name}")) as file:
                write_rejects(file, chain(*copied, listed(spool, own, plan.first_row)))


def commit(plan: Plan, spool: Spool, output: Output, done: list[SplitProgress]) -> tuple[list[Run], bool]:
    """Add a run's shards and lists to the dataset. Return its record for each split, and whether it added any."""
    base, runs = plan.base, [_run_of(plan, spool, progress) for progress in done]
    earlier = {run.split: run for run in base.runs if run.fingerprint == plan.fingerprint}
    if not any(run.written or (run.lists and not earlier) for run in runs):  # an append with nothing new
        discard_work(output.store, plan.settings.splits)
        for run in runs:
            before = earlier.get(run.split)
            run.rejects_file = before.rejects_file if before else None
            run.left_out_file = before.left_out_file if before else None
        return runs, False
    splits = dict(base.splits)
    for progress, run in zip(done, runs, strict=True):
        job = progress.job
        if progress.shards:
            shards, drawn_from = base.shards(job.split) + progress.shards, plan.settings.by_split[job.split].drawn_from
            splits[job.split] = Split(job.layout.format, job.image_extension, shards, drawn_from)
        _write_lists(plan, spool, progress, run)
    output.commit(Index(base.schema, splits, base.runs + runs), plan.settings.splits, plan.is_staged)
    return runs, True
