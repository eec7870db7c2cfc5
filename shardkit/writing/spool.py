"""All rows of a run, kept on disk so that memory does not grow with them."""

import logging
import os
import tempfile
from bisect import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardkit import progress
from shardkit.arrays import Array, take_spans
from shardkit.errors import ManifestError, OutputError
from shardkit.manifest import Manifest

logger = logging.getLogger("shardkit")

_ROW = np.dtype([("start", "<u8"), ("stop", "<u8"), ("line", "<u4"), ("fault", "u1")])
MAX_ROWS = 4_000_000_000
_LARGE = 20_000
_SPAN = 1 << 16  # rows
_SPAN_BYTES = 1 << 23


class Selection(NamedTuple):
    """Some rows of one manifest, in its order. Rows count from the start of the run."""

    source: int
    rows: Array
    lines: Array
    faults: Array
    text: bytes  # path, NUL, label, NUL, and so on

    def columns(self) -> tuple[list[bytes], list[bytes]]:
        fields = self.text.split(b"\0")
        return fields[0:-1:2], fields[1::2]


class Spool:
    """The files have no name, so they vanish with the process, signed URLs and all."""

    def __init__(self, scratch: str | None) -> None:
        self._place = scratch or tempfile.gettempdir()
        self._table = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self._text = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self.manifests: list[Manifest] = []
        self.starts = [0]  # the first row of each manifest, then the end

    def close(self) -> None:
        self._table.close()
        self._text.close()

    def __len__(self) -> int:
        return self.starts[-1]

    def fill(self, manifests: list[Manifest], quiet: bool, when_large: Callable[[], None] = lambda: None) -> None:
        """Take in all rows. `when_large` is called early on, and again, if there are many."""
        for manifest in manifests:
            with progress.bar("Reading the manifest", quiet) as bar:
                for count in self._add(manifest):
                    bar.update(count)
                    if len(self) > _LARGE:
                        when_large()
            logger.info("%s: %s", manifest.name, "\n  ".join(manifest.remarks))

    def _add(self, manifest: Manifest) -> Iterator[int]:
        """Take in a manifest, yielding the count of each block."""
        self.manifests.append(manifest)
        self.starts.append(len(self))
        for rows in manifest.rows():
            fields = [""] * (2 * len(rows) + 1)
            fields[0:-1:2], fields[1::2] = rows.paths, rows.labels
            text = "\0".join(fields).encode()
            table = np.zeros(len(rows), _ROW)
            table["stop"] = np.flatnonzero(np.frombuffer(text, np.uint8) == 0)[1::2] + 1 + self._text.tell()
            table["start"] = np.r_[self._text.tell(), table["stop"]][:-1]
            table["line"] = (
                np.arange(rows.lines.start, rows.lines.stop) if isinstance(rows.lines, range) else rows.lines
            )
            table["fault"][list(rows.faults)] = list(rows.faults.values())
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
            yield Selection(source, own, table["line"].copy(), table["fault"].copy(), b"".join(texts))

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
