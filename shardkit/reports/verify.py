"""`shardkit verify`: is every byte of a dataset as it was written?"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import google_crc32c
import numpy as np

from shardkit import catalog, progress
from shardkit.arrays import code_points
from shardkit.catalog import Index, Shard, choose_split, load_index
from shardkit.errors import DatasetError, Fault
from shardkit.shards import ShardSet, entries_of
from shardkit.sidecar import Columns, characters, strings
from shardkit.storage import PRIVATE, Location, Options, Store, connect
from shardkit.text import counted, excerpt, human_size

# The bytes of a range, and the ranges of a call: on a disk, where they should stay in the CPU's cache; in a bucket.
_RANGES = {True: (1 << 20, 1), False: (1 << 22, 4)}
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
        lines = [
            f"{counted(len(self.problems), 'problem')} among {what}:",
            *(f"  {one}" for one in self.problems[:_SHOWN]),
        ]
        lines += ["  and more; --json lists them all."] * (len(self.problems) > _SHOWN)
        return "\n".join(
            [
                *lines,
                "Restore bad files from a copy, or repeat `write` with --overwrite, or `index` for adopted shards.",
            ]
        )


def _checksum(store: Store, name: str, size: int, stop: threading.Event) -> int:
    step, count = _RANGES[store.is_local]
    crc, starts = 0, range(0, size, step)
    for first in range(0, len(starts), count):
        for piece in (
            ()
            if stop.is_set()
            else store.ranges([(name, at, min(size, at + step)) for at in starts[first : first + count]])
        ):
            crc = google_crc32c.extend(crc, b"" if isinstance(piece, Fault) else piece)
    return crc


class _Known:
    """What the index says, in a form that is quick to ask."""

    def __init__(self, index: Index) -> None:
        self.labels, self._classes = index.labels, None if index.classes is None else set(index.classes)
        self.names = {(one.size, one.crc32c): one.name for split in index.splits.values() for one in split.shards}
        self._has_character = np.zeros(0x110000, bool)
        self._has_character[code_points("".join(index.alphabet))] = True

    def lacking(self, columns: Columns) -> str:
        """The index has no checksum of its own, but it must know every character and class."""
        if self.labels == "text":
            points = characters(columns)[0]
            return "".join(map(chr, points[~self._has_character.take(points)][:1].tolist()))
        return "" if self._classes is None else min(set(strings(columns, "label")) - self._classes, default="")


def _damaged_record(shards: ShardSet, columns: Columns) -> Problem:
    try:
        for _ in shards.sweep(entries_of(shards, 0, columns)):
            pass
    except DatasetError as error:
        return Problem(*error.place)
    return Problem(shards.store.locate(shards.names[0]), None, "the records are whole, but other bytes have changed")


def _check(store: Store, known: _Known, stop: threading.Event, shard: Shard) -> Problem | None:
    """A shard's checksum covers all of its records' own, so those are looked at only to find the place."""
    shards = ShardSet(store, [shard], known.labels)
    [(_, size)] = store.stat([shard.file])
    crc = None if isinstance(size, Fault) else _checksum(store, shard.file, size, stop)
    if stop.is_set():
        return None
    is_whole = (size, crc) == (shard.size, shard.crc32c)
    if not is_whole and crc is not None and (twin := known.names.get((size, crc))):
        return Problem(store.locate(shard.file), 0, f"it holds the records of {twin}, so shards were swapped")
    try:
        if not is_whole:
            shards.confirm_present()
        [columns] = shards.sidecars()
    except DatasetError as error:
        return Problem(*error.place)
    if not is_whole:
        return _damaged_record(shards, columns)
    if shard.packed_crc32c is not None:
        [(_, size)] = store.stat([shard.name])
        if isinstance(size, Fault) or _checksum(store, shard.name, size, stop) != shard.packed_crc32c:
            return Problem(store.locate(shard.name), None, "it is missing or has changed; its unpacked copy is whole")
    if len(columns["row"]) != shard.count:
        return Problem(
            store.locate(catalog.NAME), None, f"{shard.name} has {len(columns['row']):,} samples, not {shard.count:,}"
        )
    if unknown := known.lacking(columns):
        return Problem(store.locate(catalog.NAME), None, f"it lacks {excerpt(unknown)}, which {shard.name} has")
    return None


def _check_counts(store: Store, index: Index, split: str) -> list[Problem]:
    problems, runs = [], [run for run in index.runs if run.split == split]
    are_balanced = all(run.rows == run.written + sum(run.rejects.values()) + run.filtered for run in runs)
    if not are_balanced or sum(run.written for run in runs) != index.splits[split].count:
        problems.append(Problem(store.locate(catalog.NAME), None, f"the counts of split '{split}' do not add up"))
    for name in (f"{PRIVATE}/{run.rejects_file}" for run in runs if run.rejects_file):
        if not store.exists(name):
            problems.append(Problem(store.locate(name), None, Fault.MISSING.detail))
    is_shard: Callable[[str], object] = re.compile(rf"{re.escape(split)}-[0-9]{{5,}}\.(tfrecord|tar)").fullmatch
    strays = set(filter(is_shard, store.list())) - {shard.name for own in index.splits.values() for shard in own.shards}
    why = "the index does not list it, but other readers would take it; is an append unfinished?"
    return problems + [Problem(store.locate(name), None, why) for name in sorted(strays)]


def verify(
    location: Location, split: str | None = None, *, storage_options: Options = None, quiet: bool = False
) -> Verification:
    """Check every checksum and count of every split, or of one. Each bad shard is named with its first bad record."""
    store = connect(location, storage_options)
    index = load_index(store)
    names = [choose_split(store, index, split)] if split else list(index.splits)
    shards = [shard for name in names for shard in index.shards(name)]
    problems = [problem for name in names for problem in _check_counts(store, index, name)]
    samples, stop = sum(shard.count for shard in shards), threading.Event()
    with ThreadPoolExecutor(_THREADS) as pool, progress.Bar("Verifying", quiet, samples) as bar:
        try:
            for shard, problem in zip(
                shards, pool.map(partial(_check, store, _Known(index), stop), shards), strict=True
            ):
                problems += filter(None, [problem])
                bar.update(shard.count)
        finally:
            stop.set()
    return Verification(len(shards), samples, sum(shard.size for shard in shards), problems, not problems)
