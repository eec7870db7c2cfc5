"""Shard formats: how one sample becomes the bytes of one record."""

from collections.abc import Callable
from typing import NamedTuple

from shardkit.formats import tar, tfrecord
from shardkit.images.common import Stored

# (row, path, label, class id or None, image) -> (record, where the image starts in it)
Framer = Callable[[int, bytes, bytes, int | None, Stored], tuple[bytes, int]]


class Format(NamedTuple):
    suffix: str
    footer: bytes
    framer: Callable[[str], Framer]  # takes the split's image extension


FORMATS = {
    "tfrecord": Format(".tfrecord", b"", lambda extension: tfrecord.frame),
    "webdataset": Format(".tar", tar.FOOTER, tar.framer),
}
