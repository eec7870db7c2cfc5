"""`shardkit check` and `shardkit.stat`: what is there, without reading an image."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from shardkit import progress
from shardkit.arrays import Array, pick
from shardkit.errors import Fault, StorageError, UsageError
from shardkit.manifest import manifests_at
from shardkit.options import check_encoding
from shardkit.storage import Location, Options, connect_parent, connect_root
from shardkit.storage.base import MAX_FILE_BYTES
from shardkit.storage.survey import Survey
from shardkit.text import counted, human_size, redact
from shardkit.writing.gather import REJECT
from shardkit.writing.rejects import Reject, advice, listed, write_list
from shardkit.writing.source import file_names
from shardkit.writing.spool import Selection, Spool

_BATCH = 20_000
_EXAMPLES = 20


@dataclass
class CheckReport:
    rows: int = 0
    missing: int = 0
    empty: int = 0
    unusable: int = 0  # forbidden, no file, too large, or a line that does not parse
    repeated: int = 0  # rows whose path an earlier row of their manifest has
    bytes: int = 0  # of every row's file
    first_problems: list[Reject] = field(default_factory=list)
    first_repeats: list[Reject] = field(default_factory=list)
    advice: str = ""

    @property
    def ok(self) -> bool:
        """Repeats are allowed: `write` keeps them."""
        return not (self.missing or self.empty or self.unusable)

    def __str__(self) -> str:
        counts = ", ".join(f"{getattr(self, name):,} {name}" for name in ("missing", "empty", "unusable", "repeated"))
        lines = [f"{counted(self.rows, 'row')}, {human_size(self.bytes)}: {counts}."]
        shown = self.first_problems + self.first_repeats[:5]
        lines += [f"  {one}" for one in shown]
        if len(shown) < self.missing + self.empty + self.unusable + self.repeated:
            lines.append("  and more; --list FILE writes them all.")
        return "\n".join([*lines, self.advice]).strip()


def _selections(spool: Spool, source: int) -> Iterator[Selection]:
    start, stop = spool.starts[source : source + 2]
    for first in range(start, stop, _BATCH):
        yield from spool.select(np.arange(first, min(stop, first + _BATCH)))


def _names(spool: Spool, source: int) -> Iterator[list[str]]:
    for selection in _selections(spool, source):
        yield file_names(pick(selection.columns()[0], np.flatnonzero(selection.faults == 0).tolist()))


def _findings(spool: Spool, report: CheckReport, quiet: bool) -> Iterator[Array]:
    """Count into the report, and yield the rows that are bad or repeated."""
    with progress.bar("Checking", quiet, len(spool)) as bar:
        for source, manifest in enumerate(spool.manifests):
            survey = Survey(
                manifest.root, partial(_names, spool, source), spool.starts[source + 1] - spool.starts[source]
            )
            for selection, (sizes, is_repeat) in zip(_selections(spool, source), survey.results(), strict=True):
                faults = selection.faults.copy()
                faults[faults == 0] = np.select(
                    [sizes < 0, sizes == 0, sizes > MAX_FILE_BYTES, is_repeat],
                    [-sizes, Fault.EMPTY, Fault.FILE_TOO_LARGE, Fault.REPEATED],
                )
                counts = np.bincount(faults, minlength=max(Fault) + 1)
                report.missing += int(counts[Fault.MISSING])
                report.empty += int(counts[Fault.EMPTY])
                report.unusable += int(counts[1:].sum() - counts[[Fault.MISSING, Fault.EMPTY, Fault.REPEATED]].sum())
                report.repeated += int(is_repeat.sum())
                report.bytes += int(sizes[sizes > 0].sum())
                bar.update(len(faults))
                yield np.rec.fromarrays([selection.rows[faults > 0], faults[faults > 0]], REJECT)


def check(
    manifests: Location | Sequence[Location],
    *,
    root: Location | None = None,
    encoding: str = "utf-8",
    list_file: Location | None = None,
    storage_options: Options = None,
    quiet: bool = False,
) -> CheckReport:
    """Find the rows whose image is missing or empty, the paths that repeat, and the total bytes.

    `list_file` gets a line of JSON for each such row. A store that gives no reliable answer
    raises `StorageError`; its files are never called missing.
    """
    sources = manifests_at(
        manifests, root=root, encoding=check_encoding(encoding), labels="text", options=storage_options
    )
    target = None if list_file is None else connect_parent(list_file, storage_options)
    if target and target[0].exists(target[1]):
        raise UsageError(f"{target[0].locate(target[1])} exists; give --list a new file")
    with closing(Spool(None)) as spool:
        spool.fill(sources, quiet)
        report = CheckReport(len(spool))
        found = np.concatenate(list(_findings(spool, report, quiet)))
        is_repeat = found["fault"] == Fault.REPEATED
        report.first_problems = list(listed(spool, found[~is_repeat][:_EXAMPLES]))
        report.first_repeats = list(listed(spool, found[is_repeat][:_EXAMPLES]))
        if 2 * (report.missing + report.unusable) > report.rows:
            report.advice = advice(spool, report.first_problems, nothing_good=True).strip()
        if target:
            with target[0].create_loose(target[1]) as file:
                write_list(file, listed(spool, found))
    return report


def stat(paths: Iterable[Location], *, root: Location = ".", storage_options: Options = None) -> list[int | None]:
    """Return the size of each path or URL, in order, or None where there is no such file.

    Folders are listed where that is cheaper than asking for each file. Raises `StorageError`
    rather than guess.
    """
    if isinstance(paths, str | os.PathLike):
        raise UsageError("stat takes a list of paths")
    names = [os.fspath(path) for path in paths]
    starts = range(0, len(names), _BATCH)
    survey = Survey(connect_root(root, storage_options), lambda: (names[at : at + _BATCH] for at in starts), len(names))
    sizes = [size for found, _ in survey.results() for size in found.tolist()]
    # A bucket that forbids listing says "forbidden" of a missing key, which is believed if other files are there.
    if -Fault.FORBIDDEN in sizes and not survey.witnesses:
        raise StorageError(
            f"{redact(names[sizes.index(-Fault.FORBIDDEN)])}: {Fault.FORBIDDEN.detail}. Check your credentials."
        )
    return [size if size >= 0 else None for size in sizes]
