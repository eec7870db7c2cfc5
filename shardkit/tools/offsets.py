"""The text indexes that DALI and the tfrecord package read."""

import re
from collections.abc import Iterator

from shardkit.dataset.index import Index, offsets_name
from shardkit.dataset.shards import ShardReader
from shardkit.formats.foreign import ForeignRecord
from shardkit.formats.webdataset import HEADER_BYTES, KEY_DIGITS, member_offsets
from shardkit.runtime.arrays import lengths
from shardkit.schema.field import FileField, Schema
from shardkit.schema.sidecar import Sidecar
from shardkit.storage import Store

_UNSAFE = re.compile(r"[^!-~]")  # DALI splits at white space, and reads ASCII


def offsets_line(record: ForeignRecord) -> str:
    if not record.key:
        return f"{record.start} {record.stop - record.start}\n"
    members = (
        f"{_UNSAFE.sub('_', field)} {span.start} {span.stop - span.start} {_UNSAFE.sub('_', f'{record.key}.{field}')}"
        for field, spans in record.fields.items()
        for span in spans
        if isinstance(span, slice)
    )
    return " ".join(members) + "\n"


def offsets_file(format: str, lines: list[str]) -> bytes:
    header = f"v1.2 {len(lines)}\n" if format == "webdataset" else ""
    return (header + "".join(lines)).encode()


def _tar_records(schema: Schema, image_extension: str, sidecar: Sidecar) -> Iterator[ForeignRecord]:
    """Work out the members of a tar that shardkit wrote."""
    block = sidecar.block(schema)
    # Raw pixels have a header of their own before the image's offset.
    sizes = {image_extension: sidecar["image_offset"].astype(int) + sidecar["image_length"] - HEADER_BYTES}
    for field in schema.fields:
        if isinstance(field, FileField):
            sizes[field.extension] = sidecar[f"{field.file}_length"].astype(int)
        else:
            extension, contents = field.member(block)
            sizes[extension] = lengths(contents)
    members = []
    for offsets, size in zip(member_offsets(list(sizes.values())), sizes.values(), strict=True):
        starts = sidecar["offset"].astype(int) + offsets
        members.append(map(slice, starts.tolist(), (starts + size).tolist()))
    for row, *places in zip(sidecar["row"].tolist(), *members, strict=True):
        fields = {extension: [place] for extension, place in zip(sizes, places, strict=True)}
        yield ForeignRecord(0, 0, fields, f"{row:0{KEY_DIGITS}d}")


def write_offsets(store: Store, index: Index) -> None:
    """Write the offsets of the shards that shardkit wrote, from their sidecars alone."""
    for name, split in index.splits.items():
        shards = ShardReader.of(store, index, name)
        shards.confirm_present()
        for shard, sidecar in zip(split.shards, shards.sidecars(), strict=True):
            if split.format == "webdataset":
                records = _tar_records(index.schema, split.image_extension, sidecar)
            else:
                places = zip(sidecar["offset"].tolist(), sidecar["length"].tolist(), strict=True)
                records = (ForeignRecord(start, start + size, {}) for start, size in places)
            store.put(offsets_name(shard.name), offsets_file(split.format, list(map(offsets_line, records))))
