"""A shard's sidecar, which is its samples' block on disk: where each record is, and all that it holds but its files.

It is one `.npy` structure of columns, so `numpy.load(file, mmap_mode="r")["width"]` needs no shardkit.
"""

import io
import shutil
from collections.abc import Collection, Mapping
from tempfile import SpooledTemporaryFile

import numpy as np

from shardkit.errors import OutputError
from shardkit.runtime.arrays import Array
from shardkit.schema.block import Block, PackedTexts
from shardkit.schema.field import Schema
from shardkit.storage import Store
from shardkit.storage.base import Checksummed

_MAX_BYTES = 2**31 - 1  # of a NumPy structure
_MAX_HEADER_BYTES = 2**16  # NumPy's own limit would allow about 80 columns


def optional_columns(schema: Schema) -> list[str]:
    """Return the numbers that a sidecar lacks if they are 0 for all of its samples, as they most often are."""
    return ["query_hash", *(f"{name}_source_hash" for name in schema.files)]


def hash_columns(schema: Schema) -> list[str]:
    return [*(f"{name}_hash" for name in schema.files), *optional_columns(schema)]


def number_columns(schema: Schema, without: Collection[str] = ()) -> list[tuple[str, str]]:
    """Return the names and types of the numbers that each sample has. Every table of samples has some of these."""
    columns = {
        "offset": "<u8",  # of the whole record in the shard
        "row": "<u8",
        **dict.fromkeys(hash_columns(schema), "<u8"),
        "length": "<u4",
        "crc32c": "<u4",  # of the whole record
        "image_offset": "<u4",  # from the start of the record
        "image_length": "<u4",
        "height": "<u4",
        "width": "<u4",
        **{f"{name}_length": "<u4" for name in schema.cells},
        "format": "u1",
        "channels": "u1",
    }
    for field in schema.file_fields:
        columns |= {f"{field.file}_offset": "<u4", f"{field.file}_length": "<u4"}
    for own in schema.fields:
        columns |= own.sidecar_columns
    return [column for column in columns.items() if column[0] not in without]


class Sidecar:
    """Views of the columns in a sidecar's bytes."""

    def __init__(self, data: bytes) -> None:
        header = io.BytesIO(data)
        np.lib.format.read_magic(header)
        _, _, layout = np.lib.format.read_array_header_1_0(header, max_header_size=_MAX_HEADER_BYTES)
        structure = np.frombuffer(data, layout, offset=header.tell())
        self._columns: dict[str, Array] = {name: structure[name][0] for name in layout.names or ()}
        self._cells: dict[str, PackedTexts] = {}

    def __len__(self) -> int:
        return len(self["row"])

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def cells(self, name: str) -> PackedTexts:
        if name not in self._cells:
            self._cells[name] = PackedTexts(self[f"{name}s"].data, self[f"{name}_length"])
        return self._cells[name]

    def texts(self, name: str) -> list[str]:
        return self.cells(name).tolist()

    def block(self, schema: Schema) -> Block:
        """Return the samples as rows that can be written again. Each one's line is its number in the dataset."""
        cells = {name: self.texts(name) for name in schema.cells}
        numbers: dict[str, Array] = {"line": self["row"].astype(np.int64), "fault": np.zeros(len(self), np.uint8)}
        numbers |= {name: self._columns.get(name, np.zeros(len(self), np.uint64)) for name in optional_columns(schema)}
        return Block(cells, numbers)


class SidecarWriter:
    """Collects columns piece by piece, in memory that does not grow with the shard."""

    def __init__(self, store: Store, schema: Schema) -> None:
        self._store = store
        of_fields = [column for field in schema.fields for column in field.sidecar_columns.items()]
        of_cells = [(f"{name}s", "u1") for name in schema.cells]
        columns = [*number_columns(schema, without=dict(of_fields)), *of_cells, *of_fields]
        # Widest first, so that every column is aligned.
        types = [(name, np.dtype(kind).base) for name, kind in columns]
        self._types = dict(sorted(types, key=lambda column: -column[1].itemsize))
        self._files = {name: SpooledTemporaryFile(1 << 20, dir=store.scratch_folder()) for name in self._types}  # noqa: SIM115
        self._all_zero = optional_columns(schema)

    def extend(self, numbers: Mapping[str, Array], cells: Mapping[str, PackedTexts]) -> None:
        columns = dict(numbers)
        self._all_zero = [name for name in self._all_zero if not numbers[name].any()]
        for name, texts in cells.items():
            columns |= {f"{name}s": np.frombuffer(texts.data, np.uint8), f"{name}_length": texts.sizes}
        for name, kind in self._types.items():
            self._files[name].write(columns[name].astype(kind, copy=False).tobytes())

    def save(self, name: str) -> Checksummed:
        if sum(file.tell() for file in self._files.values()) > _MAX_BYTES:
            raise OutputError("one shard would hold over 2 GB of paths and labels. Give a smaller --shard-size.")
        for column in self._all_zero:
            del self._types[column]
            self._files.pop(column).close()
        layout = []
        for column, kind in self._types.items():
            layout.append((column, kind.str.lstrip("|"), (self._files[column].tell() // kind.itemsize,)))
        with self._store.create(name) as target:
            sidecar = Checksummed(target)
            np.lib.format.write_array_header_1_0(sidecar, {"descr": layout, "fortran_order": False, "shape": ()})
            for file in self._files.values():
                with file:
                    file.seek(0)
                    shutil.copyfileobj(file, sidecar, 1 << 20)
        return sidecar
