"""The output folder, and the commit that makes a run's shards part of its dataset."""

import re
from dataclasses import replace

from shardkit.dataset.index import INDEX_FILE, Index, Run, Split, Swap, offsets_name, write_rejects
from shardkit.errors import Fault, OutputError
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt
from shardkit.schema.sidecar import Sidecar
from shardkit.sources.rejects import by_reason, listed
from shardkit.sources.spool import Spool
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.writing.plan import Plan, staged_name
from shardkit.writing.resume import SavedState, SplitProgress, discard_work
from shardkit.writing.settings import recorded


def refuse_occupied(out: Store) -> None:
    """Refuse a folder that holds something other than a dataset."""
    names = [name for name in out.list() if not name.startswith(".") and name != "lost+found"]
    if names and INDEX_FILE not in names and PRIVATE not in names:
        raise OutputError(
            f"{out} holds other files, such as {excerpt(min(names))}. Choose an empty folder, "
            "or give --overwrite to write beside them; they will not be removed."
        )


class Output:
    """A folder whose lease is held."""

    def __init__(self, lease: Lease) -> None:
        self.lease, self.store = lease, lease.store
        self.index = Index.load(self.store)
        self.swapped: list[str] = []  # the splits whose interrupted swap was just completed
        if self.index and self.index.swap:
            self.swapped = self.index.swap.splits
            self._swap(self.index)

    def confirm_finished(self, splits: list[str], fingerprint: str) -> None:
        """Make sure that splits which the index lists are still there, and tidy up after their last moments."""
        assert self.index
        for split in splits:
            expected: dict[str, int | None] = dict.fromkeys(self.index.files(split))
            for shard in self.index.shards(split):
                expected |= {shard.file: shard.size, shard.sidecar: shard.sidecar_size}
            names = sorted(expected)
            for at, size in self.store.stat(names):
                if isinstance(size, Fault) or expected[names[at]] not in (size, None):
                    problem = "is missing" if isinstance(size, Fault) else "has the wrong size"
                    raise OutputError(
                        f"{self.store.locate(names[at])} {problem}. Give --overwrite to write the split again."
                    )
            state = SavedState.load(self.store, split)
            # An unfinished overwrite or append may yet be resumed.
            if not state or (state.identity.fingerprint == fingerprint and not state.identity.is_staged):
                discard_work(self.store, [split])

    def commit(self, index: Index, splits: list[str], is_staged: bool) -> None:
        """Make `index` the dataset's, with the files of all of the run's splits in their places."""
        self.lease.confirm()
        if not is_staged:
            index.save(self.store)
            discard_work(self.store, splits)
            return
        assert self.index
        stale = {name for split in splits for name in {*self.index.files(split)} - {*index.files(split)}}
        offsets = {offsets_name(shard.name) for split in splits for shard in self.index.shards(split)}
        stale |= offsets & {f"{PRIVATE}/{name}" for name in self.store.list(PRIVATE)}
        index = replace(index, swap=Swap(splits, sorted(stale)))
        index.save(self.store)
        self._swap(index)

    def _swap(self, index: Index) -> None:
        """Move staged files in and remove what they do not replace. Any step may be repeated."""
        assert index.swap
        splits, stale = index.swap.splits, index.swap.remove
        own = re.compile(rf"({PRIVATE}/)?(rejects-)?({'|'.join(map(re.escape, splits))})[-.][\w.]+")
        if not all(map(own.fullmatch, stale)) or any_has(splits, "/"):
            raise OutputError(f"{self.store.locate(INDEX_FILE)} is damaged: it names files outside the dataset.")
        for split in splits:
            self.store.move([(staged_name(split, name), name) for name in index.files(split)])
        self.store.remove(stale)
        discard_work(self.store, splits)
        index.swap = None
        index.save(self.store)


def _run_of(plan: Plan, spool: Spool, progress: SplitProgress) -> Run:
    job, rows, bad = progress.job, progress.rows, progress.bad
    written = sum(shard.count for shard in progress.shards)
    assert written + len(bad) == rows.count, "rows were lost or repeated"
    sidecars = (Sidecar(job.out.get(job.place(shard.sidecar)) or b"") for shard in progress.shards)
    return Run(
        fingerprint=plan.fingerprint,
        split=job.split,
        settings=recorded(plan.settings, job.split, [one.manifest for one in spool.manifests]),
        manifests=[spooled.to_index() for spooled in spool.manifests],
        roots=[[plan.first_row + root.first_row, *root[1:]] for root in spool.roots],
        first_row=plan.first_row,
        end_row=plan.first_row + spool.end_row,
        rows=rows.count + rows.filtered,
        written=written,
        filtered=rows.filtered,
        rejects=by_reason(bad),
        rejects_file=plan.base.rejects_name(job.split) if len(bad) else None,
        mask_values=job.schema.label.run_values(sidecars),
    )


def commit(plan: Plan, spool: Spool, output: Output, done: list[SplitProgress]) -> tuple[list[Run], bool]:
    """Add a run's shards and rejects to the dataset. Return its record for each split, and whether it added any."""
    base, runs = plan.base, [_run_of(plan, spool, progress) for progress in done]
    earlier = {run.split: run for run in base.runs if run.fingerprint == plan.fingerprint}
    if not any(run.written or (run.rejects and not earlier) for run in runs):  # an append with nothing new
        discard_work(output.store, plan.settings.splits)
        for run in runs:
            run.rejects_file = earlier[run.split].rejects_file if run.split in earlier else None
        return runs, False
    splits = dict(base.splits)
    for progress, run in zip(done, runs, strict=True):
        job = progress.job
        if progress.shards:
            splits[job.split] = Split(job.layout.format, job.image_extension, base.shards(job.split) + progress.shards)
        if run.rejects_file:
            with output.store.create(job.place(run.rejects_path)) as file:
                write_rejects(file, listed(spool, progress.bad, plan.first_row))
    output.commit(Index(base.schema, splits, base.runs + runs), plan.settings.splits, plan.is_staged)
    return runs, True
