"""All rows of a run, kept on disk so that memory does not grow with them."""

import hashlib
import logging
import os
import tempfile
from bisect import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardkit import progress
from shardkit.arrays import Array, pick, take_spans
from shardkit.errors import Fault, ManifestError, OutputError
from shardkit.manifest import Codes, Manifest
from shardkit.manifest.places import Origin

logger = logging.getLogger("shardkit")

_ROW = np.dtype([("start", "<u8"), ("stop", "<u8"), ("line", "<u4"), ("fault", "u1")])
MAX_ROWS = 4_000_000_000
_LARGE = 20_000
_SPAN = 1 << 16  # rows
_SPAN_BYTES = 1 << 23


class Fields(NamedTuple):
    paths: list[bytes]
    labels: list[bytes]
    keys: list[bytes]  # only where the manifest is a dataset


class Selection(NamedTuple):
    """Some rows of one manifest, in its order."""

    source: int
    rows: Array  # places in the spool
    numbers: Array  # in the dataset, from the run's first. A copied dataset's rows keep their order and gaps.
    lines: Array
    faults: Array
    text: bytes  # each field of each row, with a NUL after it

    def fields(self, positions: Array | None = None) -> Fields:
        cells = self.text.split(b"\0")[:-1]
        width = len(cells) // len(self.rows)
        columns = [cells[first::width] if first < width else [] for first in range(3)]
        if positions is not None and len(positions) < len(self.rows):
            columns = [column and pick(column, positions.tolist()) for column in columns]
        return Fields(*columns)

    def texts(self) -> tuple[list[str], list[str]]:
        """Return the paths and the labels."""
        cells = self.text.decode().split("\0")[:-1]
        width = len(cells) // len(self.rows)
        return cells[0::width], cells[1::width]


class Spool:
    """The files have no name, so they vanish with the process, signed URLs and all."""

    def __init__(self, scratch: str | None) -> None:
        self._place = scratch or tempfile.gettempdir()
        self._table = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self._text = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self.manifests: list[Manifest] = []
        self.starts = [0]  # the first row of each manifest, then the end
        self._firsts = [0]  # likewise, as numbers
        self.digest = hashlib.sha256()  # of the rows as they were understood
        self.charset: list[object] = []
        self.filtered = 0

    def close(self) -> None:
        self._table.close()
        self._text.close()

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def end(self) -> int:
        """The number after the last row's."""
        return self._firsts[-1]

    @property
    def origins(self) -> list[Origin]:
        pairs = zip(self.manifests, self._firsts, strict=False)
        return [own._replace(first_row=first + own.first_row) for manifest, first in pairs for own in manifest.origins]

    def fill(
        self, manifests: list[Manifest], codes: Codes, quiet: bool, when_large: Callable[[], None] = lambda: None
    ) -> None:
        """Take in all rows. `when_large` is called early on, and again, if there are many."""
        self.charset = [codes.charset.characters, codes.charset.first_id] if codes.charset else []
        for manifest in manifests:
            with progress.Bar("Reading the manifest", quiet) as bar:
                for count in self._add(manifest, codes):
                    bar.update(count)
                    if len(self) > _LARGE:
                        when_large()
            span = manifest.stored.index.next_row if manifest.stored else self.starts[-1] - self.starts[-2]
            self._firsts.append(self.end + span)
            logger.info("%s: %s", manifest.name, "\n  ".join(manifest.remarks))

    def _add(self, manifest: Manifest, codes: Codes) -> Iterator[int]:
        """Take in a manifest, yielding the count of each block."""
        self.manifests.append(manifest)
        self.starts.append(len(self))
        for rows in manifest.rows(codes):
            columns = [rows.paths, rows.labels, *filter(None, [rows.keys])]
            fields, width = [""] * (len(columns) * len(rows) + 1), len(columns)
            for first, column in enumerate(columns):
                fields[first:-1:width] = column
            text = "\0".join(fields).encode()
            table = np.zeros(len(rows), _ROW)
            table["stop"] = (
                np.flatnonzero(np.frombuffer(text, np.uint8) == 0)[width - 1 :: width] + 1 + self._text.tell()
            )
            table["start"] = np.r_[self._text.tell(), table["stop"]][:-1]
            table["line"] = (
                np.arange(rows.lines.start, rows.lines.stop) if isinstance(rows.lines, range) else rows.lines
            )
            table["fault"][list(rows.faults)] = list(rows.faults.values())
            self.filtered += list(rows.faults.values()).count(Fault.FILTERED)
            self.digest.update(text)
            self.digest.update(table["fault"].tobytes())
            try:
                for file, data in (self._text, text), (self._table, table.tobytes()):
                    while data:
                        data = data[file.write(data) :]
            except OSError as error:
                raise OutputError.of(self._place, error) from None
            self.starts[-1] += len(rows)
            if len(self) > MAX_ROWS:
                raise ManifestError(
                    f"{manifest.name}: over the limit of {MAX_ROWS:,} rows a run. Divide the rows among splits."
                )
            yield len(rows)

    def select(self, rows: Array) -> Iterator[Selection]:
        """Yield ascending `rows`, one selection for each manifest that has some."""
        while len(rows):
            source = bisect(self.starts, int(rows[0])) - 1
            own, rows = np.split(rows, [np.searchsorted(rows, self.starts[source + 1])])
            tables, texts = zip(*self._read(own), strict=True)
            table = np.concatenate(tables)
            lines = table["line"].copy()
            numbers = lines.astype(np.int64) if self.manifests[source].stored else own - self.starts[source]
            yield Selection(source, own, numbers + self._firsts[source], lines, table["fault"].copy(), b"".join(texts))

    def sweep(self, source: int | None = None) -> Iterator[Selection]:
        """Yield all rows, or all of one manifest, in pieces."""
        start, stop = (0, len(self)) if source is None else self.starts[source : source + 2]
        for first in range(start, stop, _LARGE):
            yield from self.select(np.arange(first, min(stop, first + _LARGE)))

    def _read(self, rows: Array) -> Iterator[tuple[Array, bytes]]:
        while len(rows):
            first = int(rows[0])
            near = rows[: np.searchsorted(rows, first + _SPAN)] - first
            data = os.pread(self._table.fileno(), (int(near[-1]) + 1) * _ROW.itemsize, first * _ROW.itemsize)
            table = np.frombuffer(data, _ROW).take(near)
            base = int(table["start"][0])
            table = table[: max(1, np.searchsorted(table["stop"], base + _SPAN_BYTES))]
            text = os.pread(self._text.fileno(), int(table["stop"][-1]) - base, base)
            yield table, take_spans(text, table["start"] - base, table["stop"] - base)
            rows = rows[len(table) :]
