"""Shard formats: how samples become records."""

from collections.abc import Callable
from typing import NamedTuple

from shardkit.formats import tar, tfrecord
from shardkit.formats.common import Framed, Samples


class Format(NamedTuple):
    suffix: str
    footer: bytes
    frame: Callable[[Samples, str], Framed]  # also takes the split's image extension


FORMATS = {
    "tfrecord": Format(".tfrecord", b"", tfrecord.frame),
    "webdataset": Format(".tar", tar.FOOTER, tar.frame),
}
