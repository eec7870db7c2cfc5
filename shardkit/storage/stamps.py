"""A stamp is a hash of a file's size and version, by which a later run sees whether the file has changed.

It is the same in every process, from 0 to 2**63 - 1. A file whose version cannot be told has the stamp 0.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

NO_STAMP = 0
_SETTLING_SECONDS = 10  # one for the time's precision, and the rest for a server whose clock is behind
_DISK_VERSION = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")


class Status(NamedTuple):
    size: int
    stamp: int


class Contents(list[bytes]):
    """The bytes of neighbouring files, and the stamp of each. One list for many spares a disk Python for each file."""

    __slots__ = ("stamps",)

    def __init__(self, files: Iterable[bytes], stamps: Sequence[int]) -> None:
        super().__init__(files)
        self.stamps = stamps

    def apart(self) -> Iterator[Contents]:
        return (Contents([data], [stamp]) for data, stamp in zip(self, self.stamps, strict=True))


def content_stamp(data: bytes) -> int:
    return xxh3_64_intdigest(data) >> 1


def version_stamp(size: int, version: object) -> int:
    """An ETag comes in quotes in a header, and with some stores without them in a listing."""
    return content_stamp(f"{size} {version}".replace('"', "").encode(errors="replace")) if version else NO_STAMP


def time_stamp(size: int, modified: float | None) -> int:
    """For a time in whole seconds. A file that is new could change again within its second, so it gets no stamp."""
    if not modified or modified > time.time() - _SETTLING_SECONDS:
        return NO_STAMP
    return version_stamp(size, int(modified))


def disk_stamps(statuses: Iterable[os.stat_result]) -> list[int]:
    """The loop runs in C. Python's hash of whole numbers, unlike that of text, is the same in every process."""
    return list(map(abs, map(hash, map(_DISK_VERSION, statuses))))
