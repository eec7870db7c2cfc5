"""Rows travel in blocks, by column, from a manifest's reader all the way to a sidecar."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np

from shardkit.errors import Fault
from shardkit.images.common import SHAPE, SHAPE_COLUMNS
from shardkit.runtime.arrays import Array, as_slice, bounds, code_points, lengths, pick, take_spans
from shardkit.schema.cells import UNFIT_MARK, unmarked
from shardkit.schema.column_names import cell_name

_FEW = 64  # texts, which a loop decodes sooner than NumPy has started


def _is_storable(text: str) -> bool:
    with suppress(UnicodeEncodeError):
        return b"\0" not in text.encode()
    return False


@dataclass
class Block:
    """Some rows, by column. Each step of a write adds the columns that it learns.

    | Step            | Adds                                                                                   |
    | A source        | The cells "path", "label" and columns. The numbers "line", "fault", a dataset's "entry". |
    | The spool       | "position", among the run's rows, and "row", the number that the run gives it.         |
    | Fetch and check | The files "image" and, as of a mask, a field's. The image's shape, a field's numbers.  |
    | Framing         | The places of the files in the record. "row" now counts from the dataset's first.      |
    """

    cells: dict[str, list[str]]  # text, which `Field.parse` brings into its stored form
    numbers: dict[str, Array]
    files: dict[str, list[bytes]] = field(default_factory=dict)
    _encoded: dict[str, list[bytes]] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: list[str], labels: list[str], lines: Sequence[int] | Array) -> Block:
        if isinstance(lines, range):  # which NumPy would go through one by one
            lines = np.arange(lines.start, lines.stop)
        numbers: dict[str, Array] = {"line": np.asarray(lines, np.int64), "fault": np.zeros(len(paths), np.uint8)}
        return cls({"path": paths, "label": labels}, numbers)

    def __len__(self) -> int:
        return len(self.paths)

    def __getstate__(self) -> dict[str, Any]:
        """Cells pickle three times as fast joined, and the driver's time limits how many workers it keeps busy."""
        return vars(self) | {"cells": {name: "\0".join([*cells, ""]) for name, cells in self.cells.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, cells={name: text.split("\0")[:-1] for name, text in state["cells"].items()})

    @property
    def paths(self) -> list[str]:
        return self.cells["path"]

    @property
    def labels(self) -> list[str]:
        return self.cells["label"]

    @property
    def lines(self) -> Array:
        return self.numbers["line"]

    @property
    def faults(self) -> Array:
        """Each row's `Fault`, or 0 for a good row."""
        return self.numbers["fault"]

    @property
    def shapes(self) -> Array:
        shapes = np.empty(len(self), SHAPE)
        for name in SHAPE_COLUMNS:
            shapes[name] = self.numbers[name]
        return shapes

    def set_shapes(self, shapes: Array) -> None:
        self.numbers |= {name: shapes[name] for name in SHAPE_COLUMNS}

    def texts(self, name: str) -> list[str]:
        """Return a column of cells, as a sidecar does."""
        return self.cells[name]

    def encoded(self, name: str) -> list[bytes]:
        """Return a column of cells as UTF-8. It is kept, so ask only once the cells are final."""
        if name not in self._encoded:
            self._encoded[name] = list(map(str.encode, self.cells[name]))
        return self._encoded[name]

    def take(self, positions: Array) -> Block:
        wanted = as_slice(positions) or positions.tolist()
        cells = {name: pick(column, wanted) for name, column in self.cells.items()}
        files = {name: pick(column, wanted) for name, column in self.files.items()}
        return Block(cells, {name: column[positions] for name, column in self.numbers.items()}, files)

    def where(self, is_wanted: Array) -> Block:
        """Return some of the rows. If they are all, it is this very block."""
        return self if is_wanted.all() else self.take(np.flatnonzero(is_wanted))

    def good(self) -> Block:
        return self.where(self.faults == 0)

    def good_cells(self, name: str) -> list[str]:
        return list(compress(self.cells[name], self.faults == 0)) if self.faults.any() else self.cells[name]

    def reject(self, positions: int | list[int] | Array, fault: Fault) -> None:
        """Give some rows a fault. One that has a fault already keeps it."""
        self.faults[positions] = np.where(self.faults[positions], self.faults[positions], fault)

    def rejected(self) -> Iterator[tuple[int, Fault]]:
        """Yield the position and the fault of each bad row."""
        return ((at, Fault(self.faults[at])) for at in np.flatnonzero(self.faults).tolist())

    def storable(self) -> Block:
        """Reject the rows with a NUL or half a surrogate pair, which JSON and file names can hold and text cannot."""
        for name, cells in self.cells.items():
            if _is_storable("".join(cells)):
                continue
            for at, cell in enumerate(cells):
                if _is_storable(cell):
                    continue
                if name.startswith(cell_name("")):  # whose field rejects it, and names the value
                    cells[at] = UNFIT_MARK + ascii(unmarked(cell))[1:-1]
                else:
                    cells[at] = ascii(cell)[1:-1]
                    self.reject(at, Fault.BAD_ROW if name == "path" else Fault.BAD_LABEL)
        return self

    def with_several_paths(self, several: dict[int, list[str]]) -> Block:
        """Return the rows with some of them repeated, once for each of their several paths."""
        paths = [several.get(at, [path]) for at, path in enumerate(self.paths)]
        block = self.take(np.arange(len(self)).repeat(lengths(paths)))
        block.cells["path"] = list(chain.from_iterable(paths))
        return block


class PackedTexts:
    """A column of cells as UTF-8, end to end. A sidecar and a loader hold millions so, with no object for each."""

    def __init__(self, data: bytes | memoryview, sizes: Array) -> None:
        self.data, self.sizes = data, sizes

    @classmethod
    def of(cls, encoded: list[bytes]) -> PackedTexts:
        return cls(b"".join(encoded), lengths(encoded))

    @cached_property
    def _edges(self) -> Array:
        return bounds(self.sizes)

    def __getitem__(self, at: int) -> str:
        start, stop = self._edges[at : at + 2]
        return str(self.data[start:stop], "utf-8")

    def take(self, positions: Array) -> PackedTexts:
        starts, stops = self._edges[positions], self._edges[positions + 1]
        return PackedTexts(take_spans(bytes(self.data), starts, stops), stops - starts)

    def tolist(self) -> list[str]:
        if len(self.sizes) <= _FEW:
            return [str(self.data[start:stop], "utf-8") for start, stop in pairwise(self._edges.tolist())]
        # Decoding and splitting all at once is three times as fast as a loop. No stored text holds a NUL.
        separated = np.insert(np.frombuffer(self.data, np.uint8), self._edges[1:], 0)
        return separated.tobytes().decode().split("\0")[:-1]

    def characters(self) -> tuple[Array, Array]:
        """Return the code points of all texts end to end, and each text's count of them."""
        data = np.frombuffer(self.data, np.uint8)
        if data.max(initial=0) < 0x80:
            return data, self.sizes
        first_bytes = np.flatnonzero(data & 0xC0 != 0x80)
        return code_points(str(self.data, "utf-8")), np.diff(first_bytes.searchsorted(self._edges))
