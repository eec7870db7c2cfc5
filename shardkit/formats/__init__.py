"""Shard formats: how samples become records."""

from collections.abc import Callable
from typing import NamedTuple

from shardkit.arrays import Array
from shardkit.formats import tar, tfrecord
from shardkit.formats.common import Samples


class Format(NamedTuple):
    suffix: str
    footer: bytes
    # (samples, the split's image extension) -> (records, where the image starts in each)
    frame: Callable[[Samples, str], tuple[list[bytes], Array]]


FORMATS = {
    "tfrecord": Format(".tfrecord", b"", tfrecord.frame),
    "webdataset": Format(".tar", tar.FOOTER, tar.frame),
}
