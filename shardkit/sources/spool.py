"""All rows of a run, kept on disk so that memory does not grow with them.

A row's position is its place among them all. One file has a table of the rows' numbers, and another their cells,
each of which ends in a NUL.
"""

import hashlib
import os
import tempfile
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardkit.dataset.paths import RecordedRoot
from shardkit.errors import Fault, ManifestError, OutputError
from shardkit.runtime.arrays import Array, any_has, interleaved, take_spans
from shardkit.runtime.display import remark
from shardkit.runtime.progress import ProgressBar
from shardkit.schema.block import Block
from shardkit.sources.manifest import Manifest
from shardkit.sources.reading import ManifestReader
from shardkit.sources.row_splits import RowSplits
from shardkit.sources.sniffing import LabelOptions

MAX_ROWS = 4_000_000_000
_LARGE = 20_000
_READ_ROWS, _READ_BYTES = 1 << 16, 1 << 23  # at a time


class SpooledManifest:
    """A manifest, and where its rows are."""

    table_type: np.dtype[np.void]
    sha256: str | None
    titles: int
    remarks: list[str]

    def __init__(self, reader: ManifestReader, position: int, first_row: int, table_start: int) -> None:
        self.description, self.manifest, self.stats = reader.description, reader.description.manifest, reader.stats
        self.fields, self.columns, self.found_columns = reader.fields, reader.columns, reader.found_columns
        self.positions, self.table_start = range(position, position), table_start
        self.cells = ["path", *(field.name for field in self.fields)]
        self.row_splits = RowSplits(self.description)
        self.first_row = first_row  # its number in the dataset, counted from the run's first

    @property
    def end_row(self) -> int:
        """A copied dataset's rows keep their order and their gaps."""
        return self.first_row + (self.manifest.dataset.index.next_row if self.manifest.dataset else len(self.positions))

    def to_index(self) -> dict[str, Any]:
        dialect, rows = self.description.dialect, len(self.positions)
        return {"name": self.manifest.name, "sha256": self.sha256, "dialect": dialect, "rows": rows}

    @property
    def roots(self) -> list[RecordedRoot]:
        if not self.manifest.dataset:
            return [RecordedRoot.of(self.first_row, str(self.description.root), self.description.drop_prefix)]
        return [own._replace(first_row=self.first_row + own.first_row) for own in self.manifest.dataset.index.roots]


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
        self.has_filtered = self.has_queries = False

    def __len__(self) -> int:
        return self.manifests[-1].positions.stop if self.manifests else 0

    @property
    def end_row(self) -> int:
        return self.manifests[-1].end_row if self.manifests else 0

    @property
    def roots(self) -> list[RecordedRoot]:
        return [root for spooled in self.manifests for root in spooled.roots]

    def add(
        self, manifest: Manifest, options: LabelOptions, quiet: bool, when_large: Callable[[], None] = lambda: None
    ) -> None:
        """Take in a manifest's rows. `when_large` is called early on, and again, if there are many."""
        reader = ManifestReader(manifest, options)
        spooled = SpooledManifest(reader, len(self), self.end_row, self._table.tell())
        self.manifests.append(spooled)
        with ProgressBar("Reading the manifest", quiet) as bar:
            for block in reader:
                spooled.row_splits.add(block)
                self._write(spooled, block)
                bar.update(len(block))
                if len(self) > MAX_ROWS:
                    raise ManifestError(
                        f"{manifest.name}: over the limit of {MAX_ROWS:,} rows a run. Divide the rows among splits."
                    )
                if len(self) > _LARGE:
                    when_large()
        spooled.sha256, spooled.titles, spooled.remarks = reader.sha256, reader.titles, reader.remarks
        remark(f"{manifest.name}: " + "\n  ".join(reader.remarks), quiet)

    def _write(self, spooled: SpooledManifest, block: Block) -> None:
        block.cells = {name: block.cells[name] for name in spooled.cells}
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
        spooled.table_type = table.dtype
        self.has_filtered |= Fault.FILTERED in block.faults
        self.has_queries |= b"?" in text and any_has(block.paths, "?")
        self.has_queries |= bool(np.any(block.numbers.get("query_hash", 0)))  # as a dataset's rows may have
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
            block = Block({name: cells[first:-1:width] for first, name in enumerate(spooled.cells)}, numbers)
            # Another manifest may have columns that this one lacks.
            for name in {name for other in self.manifests for name in other.cells}.difference(spooled.cells):
                block.cells[name] = [""] * len(block)
            yield number, block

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
