"""`shardkit check` and `shardkit.stat`: what is there, without reading an image."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

import numpy as np

from shardkit import progress
from shardkit.arrays import Array
from shardkit.errors import Fault, StorageError, UsageError
from shardkit.manifest import Codes, Manifest, described
from shardkit.manifest.places import file_names
from shardkit.options import ParsingKeywords
from shardkit.storage import Location, Options, Root, connect_images, connect_parent
from shardkit.storage.files import MAX_FILE_BYTES
from shardkit.storage.survey import Survey
from shardkit.text import counted, human_size, redact
from shardkit.writing.gather import REJECT
from shardkit.writing.rejects import Reject, advice, listed, write_list
from shardkit.writing.spool import Spool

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


def _names(spool: Spool, source: int, column: int) -> Iterator[list[str]]:
    for selection in spool.sweep(source):
        paths = selection.fields(np.flatnonzero(selection.faults == 0))[column]
        yield file_names(paths, spool.manifests[source].drop_prefix)


def _surveyed(spool: Spool, source: int) -> Iterator[tuple[Array, Array, Array]]:
    """For each selection, yield its fit rows' faults, which of them are repeats, and their files' sizes."""
    manifest, rows = spool.manifests[source], spool.starts[source + 1] - spool.starts[source]
    surveys = [
        Survey(manifest.root, partial(_names, spool, source, column), rows).results()
        for column in range(2 if manifest.census.stored == "mask" else 1)
    ]
    for (sizes, is_repeat), *masks in zip(*surveys, strict=True):
        lacks_mask = masks[0][0] <= 0 if masks else np.zeros(len(sizes), bool)
        faults = np.select(
            [sizes < 0, sizes == 0, sizes > MAX_FILE_BYTES, lacks_mask, is_repeat],
            [-sizes, Fault.EMPTY, Fault.FILE_TOO_LARGE, Fault.MASK_MISSING, Fault.REPEATED],
        )
        yield faults, is_repeat, np.concatenate([sizes, *(own for own, _ in masks)])


def _findings(spool: Spool, report: CheckReport, quiet: bool) -> Iterator[Array]:
    """Count into the report, and yield the rows that are bad or repeated."""
    with progress.Bar("Checking", quiet, len(spool)) as bar:
        for source in range(len(spool.manifests)):
            for selection, (found, is_repeat, sizes) in zip(spool.sweep(source), _surveyed(spool, source), strict=True):
                faults = selection.faults.copy()
                faults[faults == 0] = found
                faults[faults == Fault.FILTERED] = 0
                counts = np.bincount(faults, minlength=max(Fault) + 1)
                missing = int(counts[[Fault.MISSING, Fault.MASK_MISSING]].sum())
                report.missing += missing
                report.empty += int(counts[Fault.EMPTY])
                report.unusable += int(counts[1:].sum() - missing - counts[[Fault.EMPTY, Fault.REPEATED]].sum())
                report.repeated += int(is_repeat.sum())
                report.bytes += int(sizes[sizes > 0].sum())
                bar.update(len(faults))
                yield np.rec.fromarrays([selection.rows[faults > 0], faults[faults > 0]], REJECT)


def check(
    manifests: Location | Sequence[Location],
    *,
    list_file: Location | None = None,
    storage_options: Options = None,
    quiet: bool = False,
    **parsing: Unpack[ParsingKeywords],
) -> CheckReport:
    """Find the rows whose image is missing or empty, the paths that repeat, and the total bytes.

    `list_file` gets a line of JSON for each such row. A store that gives no reliable answer
    raises `StorageError`; its files are never called missing.
    """
    sources = [Manifest(location, own, storage_options) for location, own in described(manifests, parsing)]
    if datasets := [source.name for source in sources if source.stored]:
        raise UsageError(f"{datasets[0]} is a dataset, which `shardkit verify` checks")
    target = None if list_file is None else connect_parent(list_file, storage_options)
    if target and target[0].exists(target[1]):
        raise UsageError(f"{target[0].locate(target[1])} exists; give --list a new file")
    with closing(Spool(None)) as spool:
        spool.fill(sources, Codes(minds_numbers=False), quiet)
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
    survey = Survey(
        Root(connect_images(root, storage_options), storage_options),
        lambda: (names[at : at + _BATCH] for at in starts),
        len(names),
    )
    sizes = [size for found, _ in survey.results() for size in found.tolist()]
    # A bucket that forbids listing says "forbidden" of a missing key, which is believed if other files are there.
    if -Fault.FORBIDDEN in sizes and not survey.witnesses:
        raise StorageError(
            f"{redact(names[sizes.index(-Fault.FORBIDDEN)])}: {Fault.FORBIDDEN.detail}. Check your credentials."
        )
    return [size if size >= 0 else None for size in sizes]
