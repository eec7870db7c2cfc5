"""Find the samples in shards that others wrote."""

import tarfile
from collections.abc import Iterator
from itertools import groupby
from mmap import mmap
from typing import IO, NamedTuple

from google_crc32c import value as crc32c

from shardkit.formats.tfrecord import masked

# Where some bytes are in the shard, or a number.
Value = slice | int


class Damage(ValueError):
    """A shard is not whole."""


class Record(NamedTuple):
    start: int
    stop: int
    fields: dict[str, list[Value]]
    key: str = ""  # in a tar


def format_of(head: bytes) -> str | None:
    if len(head) >= 12 and masked([crc32c(head[:8])])[0] == head[8:12]:
        return "tfrecord"
    return "webdataset" if head[257:262] == b"ustar" else None


def _varint(data: mmap, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 0x7F and shift < 63:
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1


def _message(data: mmap, span: Value) -> Iterator[tuple[int, Value]]:
    """Yield the numbered fields of a protobuf message."""
    if isinstance(span, int):
        raise Damage("it is no tf.train.Example")
    at = span.start
    while at < span.stop:
        tag, at = _varint(data, at)
        if tag & 7 in (1, 5):  # a float, which nothing here needs
            at += 8 if tag & 7 == 1 else 4
            continue
        number, at = _varint(data, at)
        if tag & 7 not in (0, 2) or (tag & 7 and at + number > span.stop):
            raise Damage("it is no tf.train.Example")
        yield tag >> 3, slice(at, at := at + number) if tag & 7 else number


def _values(data: mmap, feature: Value) -> Iterator[Value]:
    for kind, listed in _message(data, feature):
        for _, value in _message(data, listed) if kind in (1, 3) else ():
            if kind == 1 or isinstance(value, int):
                yield value
                continue
            at = value.start
            while at < value.stop:
                number, at = _varint(data, at)
                yield number - (number >> 63 << 64)


def _example(data: mmap, payload: slice) -> dict[str, list[Value]]:
    features = (entry for number, own in _message(data, payload) if number == 1 for _, entry in _message(data, own))
    found = {}
    for entry in (dict(_message(data, entry)) for entry in features):
        if isinstance(key := entry.get(1), slice):
            found[data[key].decode(errors="replace")] = list(_values(data, entry.get(2, slice(0, 0))))
    return found


def _tfrecord(data: mmap) -> Iterator[Record]:
    at = 0
    while at < len(data):
        head = data[at : at + 12]
        stop = at + 16 + int.from_bytes(head[:8], "little")
        if len(head) == 12 and format_of(head) is None:
            raise Damage("its length is damaged")
        if stop > len(data):
            raise Damage("the shard is cut short")
        if masked([crc32c(data[at + 12 : stop - 4])])[0] != data[stop - 4 : stop]:
            raise Damage("the checksum is wrong")
        try:
            yield Record(at, stop, _example(data, slice(at + 12, stop - 4)))
        except IndexError:
            raise Damage("it is no tf.train.Example") from None
        at = stop


def _members(file: IO[bytes], data: mmap) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Yield each member that WebDataset reads, with its key and its field."""
    try:
        with tarfile.open(fileobj=file, mode="r:", errors="replace") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                folder, slash, name = member.name.rpartition("/")
                stem, _, field = name.partition(".")
                if member.isreg() and stem and field and not member.name.startswith("__"):
                    yield folder + slash + stem, field, member
            # The library stops without a word at a damaged header, and at a cut between members.
            if data[archive.offset : archive.offset + 512] != bytes(512):
                raise Damage("the shard is cut short, or a header is damaged")
    except tarfile.TarError as error:
        raise Damage(f"the shard is cut short or damaged ({error})") from None


def _tar(file: IO[bytes], data: mmap) -> Iterator[Record]:
    for key, group in groupby(_members(file, data), lambda found: found[0]):
        members = [(field, member) for _, field, member in group]
        fields: dict[str, list[Value]] = {}
        for field, member in members:
            fields.setdefault(field, []).append(slice(member.offset_data, member.offset_data + member.size))
        yield Record(members[0][1].offset, members[-1][1].offset_data + members[-1][1].size, fields, key)


def records(format: str, file: IO[bytes], data: mmap) -> Iterator[Record]:
    """`data` maps `file`. Raises `Damage`."""
    return _tfrecord(data) if format == "tfrecord" else _tar(file, data)
