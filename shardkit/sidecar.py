"""A shard's sidecar: one `.npy` file that holds a single structure with a field per column.

`numpy.load(file, mmap_mode="r")["width"]` maps a column with no shardkit installed.
"""

import io
from collections.abc import Iterator, Mapping
from tempfile import SpooledTemporaryFile

import numpy as np

from shardkit.arrays import Array, bounds, code_points, texts
from shardkit.errors import OutputError

COLUMNS = {
    "offset": "<u8",  # of the whole record in the shard
    "row": "<u8",
    "length": "<u4",
    "crc32c": "<u4",  # of the whole record
    "image_offset": "<u4",  # from the start of the record
    "image_length": "<u4",
    "height": "<u4",
    "width": "<u4",
    "path_length": "<u4",
    "label_length": "<u4",
    "format": "u1",
    "channels": "u1",
    "paths": "u1",  # UTF-8, end to end
    "labels": "u1",
}
MASK_COLUMNS = {
    "mask_offset": "<u4",  # from the start of the record
    "mask_length": "<u4",
    "mask_values": "u1",  # 32 bytes a sample: a bit for each value, set if a pixel has it
}
_MAX_BYTES = 2**31 - 1  # of a NumPy structure

Columns = Mapping[str, Array]


class SidecarBuilder:
    """Collects columns piece by piece, in memory that does not grow with the shard."""

    def __init__(self, scratch: str | None, has_masks: bool) -> None:
        kinds = COLUMNS | MASK_COLUMNS if has_masks else COLUMNS
        # Widest first, so that every column is aligned.
        self._kinds = dict(sorted(kinds.items(), key=lambda column: -np.dtype(column[1]).itemsize))
        self._files = {name: SpooledTemporaryFile(1 << 20, dir=scratch) for name in self._kinds}  # noqa: SIM115

    def extend(self, columns: Columns) -> None:
        for name, kind in self._kinds.items():
            self._files[name].write(columns[name].astype(kind, copy=False).tobytes())

    def finish(self) -> Iterator[bytes]:
        """Yield the file's bytes."""
        if sum(file.tell() for file in self._files.values()) > _MAX_BYTES:
            raise OutputError("one shard would hold over 2 GB of paths and labels. Give a smaller --shard-size.")
        fields = [
            (name, kind, (self._files[name].tell() // np.dtype(kind).itemsize,)) for name, kind in self._kinds.items()
        ]
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": fields, "fortran_order": False, "shape": ()})
        yield header.getvalue()
        for file in self._files.values():
            with file:
                file.seek(0)
                while piece := file.read(1 << 20):
                    yield piece


def parse(data: bytes) -> Columns:
    """Return views of a sidecar's columns."""
    header = io.BytesIO(data)
    np.lib.format.read_magic(header)
    _, _, layout = np.lib.format.read_array_header_1_0(header)
    structure = np.frombuffer(data, layout, offset=header.tell())
    return {name: structure[name][0] for name in layout.names or ()}


def strings(columns: Columns, name: str) -> list[str]:
    """Return a shard's "path" or "label" column as text."""
    return texts(columns[f"{name}s"].tobytes(), columns[f"{name}_length"])


def characters(columns: Columns) -> tuple[Array, Array]:
    """Return the code points of a shard's labels, and each label's count of them."""
    data, sizes = columns["labels"], columns["label_length"]
    if data.max(initial=0) < 0x80:
        return data, sizes
    starts = np.flatnonzero(data.view(np.int8) >= -0x40)
    return code_points(data.tobytes().decode()), np.diff(starts.searchsorted(bounds(sizes)))


def mask_values(columns: Columns) -> Array:
    """Count, for each of the 256 values, the masks that have it."""
    counts: Array = np.unpackbits(columns["mask_values"]).reshape(-1, 256).sum(axis=0, dtype=np.int64)
    return counts
