"""All rows of a run, kept on disk to spare memory, and what is said of the bad ones.

A row's position is its place among them all. One file has a table of the rows' numbers, and another their cells,
each of which ends in a NUL.
"""

import hashlib
import os
import posixpath
import tempfile
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from shardkit.dataset.index import Reject
from shardkit.dataset.paths import Origin, file_names
from shardkit.errors import Fault, ManifestError, OutputError, TooManyRejects
from shardkit.runtime.arrays import Array, frequencies, interleaved, take_spans
from shardkit.runtime.display import counted, excerpt, logger
from shardkit.runtime.progress import ProgressBar
from shardkit.runtime.redaction import redact, redact_line
from shardkit.schema.block import Block
from shardkit.sources.manifest import Manifest
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions

MAX_ROWS = 4_000_000_000
_LARGE = 20_000
_READ_ROWS, _READ_BYTES = 1 << 16, 1 << 23  # at a time
# A bad row, in five bytes. `listed` looks up the rest.
REJECTED = np.dtype([("position", "<u4"), ("fault", "u1")])
_BLOCK = 4096


class SpooledManifest:
    """A manifest, and where its rows are."""

    cells: list[str]
    table_type: np.dtype[np.void]
    sha256: str | None

    def __init__(self, reader: ManifestReader, position: int, first_row: int, table_start: int) -> None:
        self.description, self.manifest, self.stats = reader.description, reader.description.manifest, reader.stats
        self.positions, self.table_start = range(position, position), table_start
        self.first_row = first_row  # its number in the dataset, counted from the run's first

    @property
    def end_row(self) -> int:
        """A copied dataset's rows keep their order and their gaps."""
        return self.first_row + (self.manifest.dataset.index.next_row if self.manifest.dataset else len(self.positions))

    def to_index(self) -> dict[str, Any]:
        dialect, rows = self.description.dialect, len(self.positions)
        return {"name": self.manifest.name, "sha256": self.sha256, "dialect": dialect, "rows": rows}

    @property
    def origins(self) -> list[Origin]:
        if not self.manifest.dataset:
            return [Origin(self.first_row, str(self.description.root), self.description.drop_prefix)]
        return [own._replace(first_row=self.first_row + own.first_row) for own in self.manifest.dataset.index.origins]


def _row_by_row(columns: list[list[str]]) -> bytes:
    return ("\0".join(interleaved(columns)) + "\0").encode()


class Spool(ExitStack):
    """The files have no name, so they vanish with the process, signed URLs and all."""

    def __init__(self, scratch: str | None) -> None:
        super().__init__()
        self._place = scratch or tempfile.gettempdir()
        self._table = self.enter_context(tempfile.TemporaryFile(dir=scratch, buffering=0))  # noqa: SIM115
        self._text = self.enter_context(tempfile.TemporaryFile(dir=scratch, buffering=0))  # noqa: SIM115
        self.manifests: list[SpooledManifest] = []
        self.digest = hashlib.sha256()  # of the rows as they were understood
        self.has_filtered = False

    def __len__(self) -> int:
        return self.manifests[-1].positions.stop if self.manifests else 0

    @property
    def end_row(self) -> int:
        return self.manifests[-1].end_row if self.manifests else 0

    @property
    def origins(self) -> list[Origin]:
        return [origin for spooled in self.manifests for origin in spooled.origins]

    def add(
        self, manifest: Manifest, options: LabelOptions, quiet: bool, when_large: Callable[[], None] = lambda: None
    ) -> None:
        """Take in a manifest's rows. `when_large` is called early on, and again, if there are many."""
        reader = ManifestReader(manifest, options)
        spooled = SpooledManifest(reader, len(self), self.end_row, self._table.tell())
        self.manifests.append(spooled)
        with ProgressBar("Reading the manifest", quiet) as bar:
            for block in reader:
                self._write(spooled, block)
                bar.update(len(block))
                if len(self) > MAX_ROWS:
                    raise ManifestError(
                        f"{manifest.name}: over the limit of {MAX_ROWS:,} rows a run. Divide the rows among splits."
                    )
                if len(self) > _LARGE:
                    when_large()
        spooled.sha256 = reader.sha256
        logger.info("%s: %s", manifest.name, "\n  ".join(reader.remarks))

    def _write(self, spooled: SpooledManifest, block: Block) -> None:
        text, base = _row_by_row(list(block.cells.values())), self._text.tell()
        stops = base + 1 + np.flatnonzero(np.frombuffer(text, np.uint8) == 0).reshape(len(block), -1)[:, -1]
        columns = {"start": np.r_[base, stops[:-1]], "stop": stops, **block.numbers}
        table = np.empty(len(block), [(name, column.dtype) for name, column in columns.items()])
        for name, column in columns.items():
            table[name] = column
        try:
            for file, data in (self._text, text), (self._table, table.tobytes()):
                while data:
                    data = data[file.write(data) :]
        except OSError as error:
            raise OutputError.of(self._place, error) from None
        spooled.positions = range(spooled.positions.start, len(self) + len(block))
        spooled.cells, spooled.table_type = list(block.cells), table.dtype
        self.has_filtered |= Fault.FILTERED in block.faults
        # Indexes hold fingerprints of this digest, by which a repeated run is known, so these bytes must not change.
        if (entries := block.numbers.get("entry")) is not None:
            text = _row_by_row([*block.cells.values(), entries.tobytes().hex(" ", entries.itemsize).split()])
        self.digest.update(text)
        self.digest.update(block.faults.tobytes())

    def select(self, positions: Array) -> Iterator[tuple[int, Block]]:
        """Yield the rows at ascending positions: for each manifest that has some, its number and a block."""
        while len(positions):
            number = bisect(self.manifests, positions[0], key=lambda one: one.positions.stop)
            spooled = self.manifests[number]
            own, positions = np.split(positions, [positions.searchsorted(spooled.positions.stop)])
            within = own - spooled.positions.start
            tables, texts = zip(*self._read(spooled, within), strict=True)
            table, cells = np.concatenate(tables), b"".join(texts).decode().split("\0")
            numbers = {name: table[name].copy() for name in (table.dtype.names or ())[2:]}
            numbers["position"] = own
            numbers["row"] = spooled.first_row + (numbers["line"] if spooled.manifest.dataset else within)
            width = len(spooled.cells)
            yield number, Block({name: cells[first:-1:width] for first, name in enumerate(spooled.cells)}, numbers)

    def sweep(self, positions: range | None = None) -> Iterator[tuple[int, Block]]:
        """As `select`, for a range of rows or for all, in pieces."""
        positions = range(len(self)) if positions is None else positions
        for first in positions[::_LARGE]:
            yield from self.select(np.arange(first, min(positions.stop, first + _LARGE)))

    def _read(self, spooled: SpooledManifest, within: Array) -> Iterator[tuple[Array, bytes]]:
        size = spooled.table_type.itemsize
        while len(within):
            first = int(within[0])
            near = within[: within.searchsorted(first + _READ_ROWS)] - first
            data = os.pread(self._table.fileno(), (int(near[-1]) + 1) * size, spooled.table_start + first * size)
            table = np.frombuffer(data, spooled.table_type).take(near)
            base = int(table["start"][0])
            table = table[: max(1, table["stop"].searchsorted(base + _READ_BYTES))]
            text = os.pread(self._text.fileno(), int(table["stop"][-1]) - base, base)
            yield table, take_spans(text, table["start"] - base, table["stop"] - base)
            within = within[len(table) :]


def bad_rows(columns: Mapping[str, Array] | Array) -> Array:
    """Return the `REJECTED` rows of any table that has positions and faults."""
    at = np.flatnonzero(columns["fault"])
    bad = np.empty(len(at), REJECTED)
    bad["position"], bad["fault"] = columns["position"][at], columns["fault"][at]
    return bad


def all_bad_rows(tables: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, REJECTED), *tables])


def listed(spool: Spool, bad: Array, first_row: int = 0) -> Iterator[Reject]:
    """Spell out bad rows, in manifest order."""
    bad = bad.take(np.argsort(bad["position"]))
    faults = map(Fault, map(int, bad["fault"]))
    for start in range(0, len(bad), _BLOCK):
        for number, block in spool.select(bad["position"][start : start + _BLOCK].astype(np.int64)):
            name = spool.manifests[number].manifest.name
            rows = zip(block.numbers["row"].tolist(), block.lines.tolist(), block.paths, faults, strict=False)
            for row, line, path, fault in rows:
                shown = redact_line(path) if fault is Fault.BAD_ROW else redact(path)
                yield Reject(name, line, first_row + row, shown, fault.reason, fault.detail)


def place_of(spool: Spool, position: int) -> str:
    [(number, block)] = spool.select(np.array([position]))
    return f"{spool.manifests[number].manifest.name}, line {block.lines[0]}: {excerpt(redact(block.paths[0]), 200)}"


def by_reason(bad: Array) -> dict[str, int]:
    return {Fault(fault).reason: count for fault, count in frequencies(bad["fault"]).items()}


def advice(spool: Spool, alike: list[Reject], nothing_good: bool) -> str:
    if alike[0].reason not in (Fault.MISSING.reason, Fault.FORBIDDEN.reason):
        return ""
    name = alike[0].manifest
    description = next(one.description for one in spool.manifests if one.manifest.name == name)
    if alike[0].reason == Fault.FORBIDDEN.reason:
        return f"Check your permissions or credentials for {description.root}, and that --root is right. "
    folder = posixpath.dirname(os.path.commonprefix(file_names([reject.path for reject in alike])))
    shared = f"They are all under {excerpt(folder)}. " if folder.strip("./") and not nothing_good else ""
    return shared + description.advice([reject.path for reject in alike if reject.manifest == name])


def too_many(spool: Spool, bad: Array, tolerated: int | None) -> TooManyRejects:
    """Explain why the run stops. `tolerated` is None where not one good image was found."""
    [(reason, count)] = Counter(by_reason(bad)).most_common(1)
    alike = list(islice(listed(spool, bad[bad["fault"] == Fault[reason.upper()]]), 10_000))
    if tolerated is None:
        verdict, fix = f"none of the {counted(len(bad), 'row')} tried gave an image", ""
    else:
        verdict = f"{len(bad):,} of {counted(len(spool), 'row')} are bad so far, and {tolerated:,} are tolerated"
        fix = "Mend them, or allow more with --max-bad; the same command then resumes."
    examples = "".join(f"  {reject}\n" for reject in alike[:3])
    hint = advice(spool, alike, tolerated is None) + fix
    return TooManyRejects(f"{verdict}. For {count:,} of them the reason is the same:\n{examples}{hint}".rstrip())
