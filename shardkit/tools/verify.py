"""`shardkit verify`: is every byte of a dataset as it was written?"""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from shardkit.dataset.index import INDEX_FILE, Index, Shard, chosen_splits, is_shard_name, load_index
from shardkit.dataset.shards import ShardReader
from shardkit.errors import DatasetError, Fault
from shardkit.runtime.display import counted, excerpt, human_size
from shardkit.runtime.progress import ProgressBar
from shardkit.schema.sidecar import Sidecar
from shardkit.storage import Location, StorageOptions, Store, connect

_THREADS, _SHOWN = 8, 20


@dataclass(frozen=True)
class Problem:
    file: str
    record: int | None
    problem: str

    def __str__(self) -> str:
        return f"{self.file}{'' if self.record is None else f', record {self.record}'}: {self.problem}"


@dataclass(frozen=True)
class Verification:
    shards: int
    samples: int
    bytes: int
    problems: list[Problem]
    ok: bool

    def __str__(self) -> str:
        what = f"{counted(self.samples, 'sample')} in {counted(self.shards, 'shard')} ({human_size(self.bytes)})"
        if self.ok:
            return f"All {what} are whole."
        lines = [f"{counted(len(self.problems), 'problem')} among {what}:"]
        lines += [f"  {one}" for one in self.problems[:_SHOWN]]
        if len(self.problems) > _SHOWN:
            lines.append("  and more; --json lists them all.")
        advice = "Restore bad files from a copy, or write the dataset to a new folder; for adopted shards, run `index`."
        return "\n".join([*lines, advice])


def _damaged_record(shards: ShardReader, sidecar: Sidecar) -> Problem:
    try:
        for _ in shards.sweep(shards.entries(0, sidecar)):
            pass
    except DatasetError as error:
        return Problem(*error.place)
    return Problem(shards.store.locate(shards.names[0]), None, "the records are whole, but other bytes have changed")


def _check(store: Store, index: Index, stop: threading.Event, shard: Shard) -> Problem | None:
    """A shard's checksum covers all of its records' own, so those are looked at only to find the place."""
    shards = ShardReader(store, [shard], index.schema)
    [(_, size)] = store.stat([shard.file])
    crc = None if isinstance(size, Fault) else store.checksum(shard.file, size, stop)
    if stop.is_set():
        return None
    is_whole = (size, crc) == (shard.size, shard.crc32c)
    others = (other for split in index.splits.values() for other in split.shards)
    if not is_whole and (twin := next((one.name for one in others if (one.size, one.crc32c) == (size, crc)), None)):
        return Problem(store.locate(shard.file), 0, f"it holds the records of {twin}, so shards were swapped")
    try:
        if not is_whole:
            shards.confirm_present()
        [sidecar] = shards.sidecars()
    except DatasetError as error:
        return Problem(*error.place)
    if not is_whole:
        return _damaged_record(shards, sidecar)
    if shard.packed_crc32c is not None:
        [(_, size)] = store.stat([shard.name])
        if isinstance(size, Fault) or store.checksum(shard.name, size, stop) != shard.packed_crc32c:
            return Problem(store.locate(shard.name), None, "it is missing or has changed; its unpacked copy is whole")
    if len(sidecar) != shard.count:
        counts = f"{len(sidecar):,} samples, not {shard.count:,}"
        return Problem(store.locate(INDEX_FILE), None, f"{shard.name} has {counts}")
    # The index has no checksum of its own, but it must know every character and class.
    if unknown := {value for field in index.schema.fields for value in field.without_ids(sidecar)}:
        return Problem(store.locate(INDEX_FILE), None, f"it lacks {excerpt(min(unknown))}, which {shard.name} has")
    return None


def _check_counts(store: Store, index: Index, split: str) -> list[Problem]:
    problems, runs = [], index.runs_of(split)
    are_balanced = all(run.rows == run.written + sum(run.rejects.values()) + run.filtered for run in runs)
    if not are_balanced or sum(run.written for run in runs) != index.splits[split].count:
        problems.append(Problem(store.locate(INDEX_FILE), None, f"the counts of split '{split}' do not add up"))
    for name in (name for run in runs for name in run.lists):
        if not store.exists(name):
            problems.append(Problem(store.locate(name), None, Fault.MISSING.detail))
    strays = {name for name in store.list() if is_shard_name(split, name)}
    strays -= {shard.name for own in index.splits.values() for shard in own.shards}
    why = "the index does not list it, but other readers would take it; is an append unfinished?"
    return problems + [Problem(store.locate(name), None, why) for name in sorted(strays)]


def verify(
    location: Location, split: str | None = None, *, storage_options: StorageOptions = None, quiet: bool = False
) -> Verification:
    """Check every checksum and count of every split, or of one. Each bad shard is named with its first bad record."""
    store = connect(location, storage_options)
    index = load_index(store)
    names = chosen_splits(store, index, split)
    shards = [shard for name in names for shard in index.shards(name)]
    problems = [problem for name in names for problem in _check_counts(store, index, name)]
    samples, stop = sum(shard.count for shard in shards), threading.Event()
    with ThreadPoolExecutor(_THREADS) as pool, ProgressBar("Verifying", quiet, samples) as bar:
        try:
            for shard, problem in zip(shards, pool.map(partial(_check, store, index, stop), shards), strict=True):
                if problem:
                    problems.append(problem)
                bar.update(shard.count)
        finally:
            stop.set()
    return Verification(len(shards), samples, sum(shard.size for shard in shards), problems, not problems)
