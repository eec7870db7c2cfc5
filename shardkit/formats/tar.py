"""Frame a sample as two USTAR members, from cached header templates."""

import io
from collections.abc import Iterable, Sequence
from functools import cache, partial
from operator import itemgetter

import numpy as np

from shardkit.arrays import Array, lengths
from shardkit.formats.common import Framed, Memo, Samples, joined, packed, unpacked
from shardkit.images.common import RAW

FOOTER = bytes(1024)
MASK_EXTENSION = "mask.png"
_KEY_DIGITS = 10
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(512 - 156, b"\0")
_ZEROS = [bytes(size) for size in range(512)]


def _template(extension: bytes, size: int) -> tuple[bytes, int]:
    """Return the fields between the key and the checksum, and the checksum of a header with no key."""
    name = (b"." + extension).ljust(100 - _KEY_DIGITS, b"\0")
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
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": unpacked(shape)[1:]})
    return header.getvalue()


def _member(keys: list[bytes], key_sums: Array, extension: str, contents: Sequence[bytes]) -> list[Iterable[bytes]]:
    sizes = lengths(contents)
    templates = _template_by_size(extension).of(sizes.tolist())
    checksums = key_sums + np.fromiter(map(itemgetter(1), templates), np.int64)
    padding = map(_ZEROS.__getitem__, (-sizes & 511).tolist())
    return [keys, map(itemgetter(0), templates), _tail.of(checksums.tolist()), contents, padding]


def second_member(first_sizes: Array) -> Array:
    """Return where the data of a sample's second member starts."""
    starts: Array = 1024 + first_sizes + (-first_sizes & 511)
    return starts


def frame(samples: Samples, image_extension: str) -> Framed:
    digits = samples.rows[:, None] // 10 ** np.arange(_KEY_DIGITS)[::-1] % 10 + ord("0")
    keys, key_sums = digits.astype(np.uint8).view(f"V{_KEY_DIGITS}").ravel().tolist(), digits.sum(axis=1)
    images = samples.images
    if samples.shapes["format"][0] == RAW:
        images = list(joined(_npy_header.of(packed(samples.shapes)), images))
    if samples.masks is not None:
        label = _member(keys, key_sums, MASK_EXTENSION, samples.masks)
    elif samples.class_ids is None:
        label = _member(keys, key_sums, "txt", samples.labels)
    else:
        label = _member(keys, key_sums, "cls", [b"%d" % class_id for class_id in samples.class_ids])
    records = joined(*_member(keys, key_sums, image_extension, images), *label)
    sizes = lengths(images)
    return Framed(list(records), 512 + sizes - lengths(samples.images), second_member(sizes) if samples.masks else None)
