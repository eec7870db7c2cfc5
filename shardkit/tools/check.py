"""`shardkit check` and `shardkit.stat`: what is there, without reading an image."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import Unpack

import numpy as np

from shardkit.dataset.index import Reject, write_rejects
from shardkit.dataset.paths import file_names
from shardkit.errors import Fault, StorageError, UsageError
from shardkit.redaction import redact
from shardkit.runtime.arrays import Array, frequencies
from shardkit.runtime.display import counted, human_size
from shardkit.runtime.progress import ProgressBar
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.sources.finding import find_manifests
from shardkit.sources.kept_columns import KeepColumns, KeptColumns
from shardkit.sources.options import ParsingKeywords, per_manifest
from shardkit.sources.rejects import advice, all_bad_rows, bad_rows, listed
from shardkit.sources.sniffing import LabelOptions
from shardkit.sources.splits import SplitChoice
from shardkit.sources.spool import Spool, SpooledManifest
from shardkit.storage import Location, Root, StorageOptions, connect_images, connect_parent
from shardkit.storage.base import MAX_FILE_BYTES
from shardkit.storage.survey import SizeSurvey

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


def _names(spool: Spool, spooled: SpooledManifest, schema: Schema, cell: str) -> Iterator[list[str]]:
    for _, block in spool.sweep(spooled.positions):
        yield file_names(schema.paths_to_read(block.good(), cell), spooled.description.drop_prefix)


def _checked(spool: Spool, spooled: SpooledManifest, report: CheckReport) -> Iterator[Block]:
    """Yield a manifest's rows with the faults that their files' sizes show. Count repeats and bytes into the report."""
    schema, root = Schema(spooled.fields), spooled.description.root
    columns = (partial(_names, spool, spooled, schema, cell) for cell in schema.files.values())
    surveys = [SizeSurvey(root, names, len(spooled.positions)).results() for names in columns]
    for (_, block), (sizes, is_repeat), *of_fields in zip(spool.sweep(spooled.positions), *surveys, strict=True):
        good = np.flatnonzero(block.faults == 0)
        block.faults[block.faults == Fault.FILTERED] = 0
        problems = [sizes < 0, sizes == 0, sizes > MAX_FILE_BYTES]
        block.faults[good] = np.select(problems, [-sizes, Fault.EMPTY, Fault.FILE_TOO_LARGE])
        report.bytes += int(sizes[sizes > 0].sum())
        for own, (file_sizes, _) in zip(schema.file_fields, of_fields, strict=True):
            block.reject(good[file_sizes <= 0], own.missing)
            report.bytes += int(file_sizes[file_sizes > 0].sum())
        block.reject(good[is_repeat], Fault.REPEATED)
        report.repeated += int(is_repeat.sum())
        missing = [Fault.MISSING, *(own.missing for own in schema.file_fields)]
        for fault, count in frequencies(block.faults).items():
            if fault in missing:
                report.missing += count
            elif fault == Fault.EMPTY:
                report.empty += count
            elif fault not in (0, Fault.REPEATED):
                report.unusable += count
        yield block


def _findings(spool: Spool, report: CheckReport, quiet: bool) -> Iterator[Array]:
    """Yield the rows that are bad or repeated."""
    with ProgressBar("Checking", quiet, len(spool)) as bar:
        for spooled in spool.manifests:
            for block in _checked(spool, spooled, report):
                bar.update(len(block))
                yield bad_rows(block.numbers)


def check(
    manifests: Location | Sequence[Location],
    *,
    list_file: Location | None = None,
    keep_columns: KeepColumns = None,
    allow_missing_columns: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
    **parsing: Unpack[ParsingKeywords],
) -> CheckReport:
    """Find the rows whose image is missing or empty, the paths that repeat, and the total bytes.

    `list_file` gets a line of JSON for each such row. A store that gives no reliable answer
    raises `StorageError`; its files are never called missing.
    """
    kept = KeptColumns.parse(keep_columns, allow_missing_columns)
    inputs = [(location, replace(own, kept=kept)) for location, own in per_manifest(manifests, parsing)]
    sources = find_manifests(inputs, [SplitChoice(ignore=True)] * len(inputs), storage_options)
    if datasets := [source.name for source in sources if source.dataset]:
        raise UsageError(f"{datasets[0]} is a dataset, which `shardkit verify` checks")
    target = None if list_file is None else connect_parent(list_file, storage_options)
    if target and target[0].exists(target[1]):
        raise UsageError(f"{target[0].locate(target[1])} exists; give --list a new file")
    with Spool(None) as spool:
        for source in sources:
            spool.add(source, LabelOptions(refuses_possible_ids=False), quiet)
        report = CheckReport(len(spool))
        found = all_bad_rows(_findings(spool, report, quiet))
        is_repeat = found["fault"] == Fault.REPEATED
        report.first_problems = list(listed(spool, found[~is_repeat][:_EXAMPLES]))
        report.first_repeats = list(listed(spool, found[is_repeat][:_EXAMPLES]))
        if 2 * (report.missing + report.unusable) > report.rows:
            report.advice = advice(spool, report.first_problems, nothing_good=True).strip()
        if target:
            with target[0].create_loose(target[1]) as file:
                write_rejects(file, listed(spool, found))
    return report


def stat(
    paths: Iterable[Location], *, root: Location = ".", storage_options: StorageOptions = None
) -> list[int | None]:
    """Return the size of each path or URL, in order, or None where there is no such file.

    Folders are listed where that is cheaper than asking for each file. Raises `StorageError`
    rather than guess.
    """
    if isinstance(paths, str | os.PathLike):
        raise UsageError("stat takes a list of paths")
    names = [os.fspath(path) for path in paths]
    files = Root(connect_images(root, storage_options), storage_options)
    survey = SizeSurvey(files, lambda: map(list, batched(names, _BATCH, strict=False)), len(names))
    sizes = [size for found, _ in survey.results() for size in found.tolist()]
    # A bucket that forbids listing says "forbidden" of a missing key, which is believed if other files are there.
    if -Fault.FORBIDDEN in sizes and not survey.known_good:
        raise StorageError(
            f"{redact(names[sizes.index(-Fault.FORBIDDEN)])}: {Fault.FORBIDDEN.detail}. Check your credentials."
        )
    return [size if size >= 0 else None for size in sizes]
