"""All rows of a run, kept on disk so that memory does not grow with them.

A row's position is its place among them all. One file has a table of the rows' numbers, and another their cells,
each of which ends in a NUL.
"""

import hashlib
import logging
import os
import tempfile
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from shardkit.dataset.paths import Origin
from shardkit.errors import Fault, ManifestError, OutputError
from shardkit.runtime.arrays import Array, interleaved, take_spans
from shardkit.runtime.progress import ProgressBar
from shardkit.schema.block import Block
from shardkit.schema.field import LabelStats
from shardkit.sources.manifest import Manifest
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import Description, LabelOptions

logger = logging.getLogger("shardkit")

MAX_ROWS = 4_000_000_000
_LARGE = 20_000
_READ_ROWS, _READ_BYTES = 1 << 16, 1 << 23  # at a time


class SpooledManifest(NamedTuple):
    description: Description
    stats: LabelStats
    sha256: str | None
    positions: range
    rows: range  # its numbers in the dataset, from the run's first. A copied dataset's rows keep their order and gaps.
    cells: list[str]
    table_start: int  # in bytes
    table_type: np.dtype[np.void]

    @property
    def manifest(self) -> Manifest:
        return self.description.manifest

    @property
    def origins(self) -> list[Origin]:
        if not self.manifest.dataset:
            return [Origin(self.rows.start, str(self.description.root), self.description.drop_prefix)]
        return [own._replace(first_row=self.rows.start + own.first_row) for own in self.manifest.dataset.index.origins]


def _row_by_row(columns: list[list[str]]) -> bytes:
    return ("\0".join(interleaved(columns)) + "\0").encode()


class Spool(ExitStack):
    """The files have no name, so they vanish with the process, signed URLs and all."""

    def __init__(self, scratch: str | None) -> None:
        super().__init__()
        self._place = scratch or tempfile.gettempdir()
        self._table = self.enter_context(tempfile.TemporaryFile(dir=scratch, buffering=0))  # noqa: SIM115
        self._text = self.enter_context(tempfile.TemporaryFile(dir=scratch, buffering=0))  # noqa: SIM115
        self._count = 0
        self.manifests: list[SpooledManifest] = []
        self.digest = hashlib.sha256()  # of the rows as they were understood
        self.has_filtered = False

    def __len__(self) -> int:
        return self._count

    @property
    def end_row(self) -> int:
        return self.manifests[-1].rows.stop if self.manifests else 0

    @property
    def origins(self) -> list[Origin]:
        return [origin for spooled in self.manifests for origin in spooled.origins]

    def add(
        self, manifest: Manifest, options: LabelOptions, quiet: bool, when_large: Callable[[], None] = lambda: None
    ) -> None:
        """Take in a manifest's rows. `when_large` is called early on, and again, if there are many."""
        reader, start, table_start = ManifestReader(manifest, options), len(self), self._table.tell()
        with ProgressBar("Reading the manifest", quiet) as bar:
            for block in reader:
                table_type = self._write(block)
                bar.update(len(block))
                if len(self) > MAX_ROWS:
                    raise ManifestError(
                        f"{manifest.name}: over the limit of {MAX_ROWS:,} rows a run. Divide the rows among splits."
                    )
                if len(self) > _LARGE:
                    when_large()
        logger.info("%s: %s", manifest.name, "\n  ".join(reader.remarks))
        positions = range(start, len(self))
        rows = range(
            self.end_row, self.end_row + (manifest.dataset.index.next_row if manifest.dataset else len(positions))
        )
        self.manifests.append(
            SpooledManifest(
                reader.description,
                reader.stats,
                reader.sha256,
                positions,
                rows,
                list(block.cells),
                table_start,
                table_type,
            )
        )

    def _write(self, block: Block) -> np.dtype[np.void]:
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
        self._count += len(block)
        self.has_filtered |= Fault.FILTERED in block.faults
        # Indexes hold fingerprints of this digest, by which a repeated run is known, so these bytes must not change.
        if (entries := block.numbers.get("entry")) is not None:
            text = _row_by_row([*block.cells.values(), entries.tobytes().hex(" ", entries.itemsize).split()])
        self.digest.update(text)
        self.digest.update(block.faults.tobytes())
        return table.dtype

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
            numbers["row"] = spooled.rows.start + (numbers["line"] if spooled.manifest.dataset else within)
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
