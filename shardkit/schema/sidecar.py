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


def number_columns(schema: Schema, without: Collection[str] = ()) -> list[tuple[str, str]]:
    """Return the names and types of the numbers that each sample has. Every table of samples has some of these."""
    columns = {
        "offset": "<u8",  # of the whole record in the shard
        "row": "<u8",
        **{f"{name}_hash": "<u8" for name in ("query", *schema.files)},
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
        _, _, layout = np.lib.format.read_array_header_1_0(header)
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

    def block(self, schema: Schema) -> Block:
        """Return the samples as rows that can be written again. Each one's line is its number in the dataset."""
        cells = {name: self.cells(name).tolist() for name in schema.cells}
        numbers: dict[str, Array] = {"line": self["row"].astype(np.int64), "fault": np.zeros(len(self), np.uint8)}
        numbers["query_hash"] = self._columns.get("query_hash", np.zeros(len(self), np.uint64))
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
        self._has_queries = False

    def extend(self, numbers: Mapping[str, Array], cells: Mapping[str, PackedTexts]) -> None:
        columns = dict(numbers)
        self._has_queries |= bool(numbers["query_hash"].any())
        for name, texts in cells.items():
            columns |= {f"{name}s": np.frombuffer(texts.data, np.uint8), f"{name}_length": texts.sizes}
        for name, kind in self._types.items():
            self._files[name].write(columns[name].astype(kind, copy=False).tobytes())

    def save(self, name: str) -> Checksummed:
        if sum(file.tell() for file in self._files.values()) > _MAX_BYTES:
            raise OutputError("one shard would hold over 2 GB of paths and labels. Give a smaller --shard-size.")
        if not self._has_queries:  # as in nearly every dataset
            del self._types["query_hash"]
            self._files.pop("query_hash").close()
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
