"""Frame a sample as USTAR members, from cached header templates.

The image, the label and each further file have a member of their own. The other columns share one of JSON.
"""

import io
from collections.abc import Iterable
from functools import cache, partial
from operator import itemgetter

import numpy as np

from shardkit.formats.framing import Memo, joined, row_bytes, shape_of
from shardkit.images.common import RAW
from shardkit.runtime.arrays import Array, lengths
from shardkit.runtime.display import json_string
from shardkit.schema.block import Block
from shardkit.schema.field import Field, FileField, Schema

FOOTER, FRAMING_BYTES = bytes(1024), 1500
HEADER_BYTES = 512
KEY_DIGITS = 10
JSON_MEMBER = "json"
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(512 - 156, b"\0")
_ZEROS = [bytes(size) for size in range(512)]


def _template(extension: bytes, size: int) -> tuple[bytes, int]:
    """Return the fields between the key and the checksum, and the checksum of a header with no key."""
    name = (b"." + extension).ljust(100 - KEY_DIGITS, b"\0")
    fields = name + b"0000444\0" + b"0000000\0" * 2 + b"%011o\0" % size + b"00000000000\0"
    return fields, sum(fields + b" " * 8 + _AFTER_CHECKSUM)


@cache
def _template_by_size(extension: str) -> Memo[int, tuple[bytes, int]]:
    return Memo(partial(_template, extension.encode()))


@Memo
def _tail(checksum: int) -> bytes:
    return b"%06o\0 " % checksum + _AFTER_CHECKSUM


@Memo
def _npy_header(shape: bytes) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape_of(shape)[1:]})
    return header.getvalue()


def _member(
    keys: list[bytes], key_sums: Array, extension: str, contents: list[bytes], sizes: Array
) -> list[Iterable[bytes]]:
    templates = _template_by_size(extension).of(sizes.tolist())
    checksums = key_sums + np.fromiter(map(itemgetter(1), templates), np.int64)
    padding = map(_ZEROS.__getitem__, (-sizes & 511).tolist())
    return [keys, map(itemgetter(0), templates), _tail.of(checksums.tolist()), contents, padding]


def member_offsets(sizes: list[Array]) -> list[Array]:
    """Return where the contents of each member start in a record, given the sizes of each."""
    offsets = [np.full(len(sizes[0]), HEADER_BYTES)]
    for size in sizes[:-1]:
        offsets.append(offsets[-1] + size + (-size & 511) + HEADER_BYTES)
    return offsets


def json_member(block: Block, schema: Schema) -> dict[str, list[bytes]]:
    """Return the member that the columns of values share, by its extension, if there are any."""
    fields = [field for field in schema.columns.values() if not isinstance(field, FileField)]
    if not fields:
        return {}
    template = "{" + ", ".join(f"{json_string(field.key).replace('%', '%%')}: %s" for field in fields) + "}"
    rows = zip(*(field.json_texts(block.cells[field.name]) for field in fields), strict=True)
    return {JSON_MEMBER: list(map(str.encode, map(template.__mod__, rows)))}


def with_members(schema: Schema) -> list[Field]:
    """Return the fields that have a member of their own, in the order of those."""
    return [field for field in schema.fields if field is schema.label or isinstance(field, FileField)]


def frame(block: Block, schema: Schema, image_extension: str) -> list[bytes]:
    digits = block.numbers["row"][:, None] // 10 ** np.arange(KEY_DIGITS)[::-1] % 10 + ord("0")
    keys, key_sums = digits.astype(np.uint8).view(f"V{KEY_DIGITS}").ravel().tolist(), digits.sum(axis=1)
    images = block.files["image"]
    if block.numbers["format"][0] == RAW:
        images = joined(_npy_header.of(row_bytes(block.shapes)), images)
    fields = with_members(schema)
    members = [
        (image_extension, images),
        *(field.member(block) for field in fields),
        *json_member(block, schema).items(),
    ]
    sizes = [lengths(contents) for _, contents in members]
    image_offsets, *field_offsets = member_offsets(sizes)
    block.numbers["image_offset"] = image_offsets + sizes[0] - block.numbers["image_length"]  # past a .npy header
    for field, offsets in zip(fields, field_offsets, strict=False):
        if isinstance(field, FileField):
            block.numbers[f"{field.file}_offset"] = offsets
    columns = []
    for (extension, contents), size in zip(members, sizes, strict=True):
        columns += _member(keys, key_sums, extension, contents, size)
    return joined(*columns)
