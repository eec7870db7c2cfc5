"""Find the samples in shards that others wrote, and spell the offsets that DALI and the tfrecord package read."""

import re
import struct
import tarfile
from collections.abc import Iterator
from itertools import groupby
from mmap import mmap
from typing import IO, NamedTuple

from google_crc32c import value as crc32c

from shardkit.formats.tfrecord import BYTES_LIST, FLOAT_LIST, INT64_LIST, crc_fields

# Where some bytes are in the shard, or a number.
Value = slice | int | float
_VARINT, _LENGTH_DELIMITED, _FLOATS = 0, 2, {1: struct.Struct("<d"), 5: struct.Struct("<f")}  # protobuf's wire types
_METADATA = re.compile(r"__[^/]*__(?:/|$)")  # members that WebDataset passes over
_UNSAFE = re.compile(r"[^!-~]")  # DALI splits at white space, and reads ASCII


class Damage(ValueError):
    """A shard is not whole."""


class ForeignRecord(NamedTuple):
    start: int
    stop: int
    fields: dict[str, list[Value]]
    key: str = ""  # in a tar


def format_of(head: bytes) -> str | None:
    if len(head) >= 12 and crc_fields([crc32c(head[:8])])[0] == head[8:12]:
        return "tfrecord"
    return "webdataset" if head[257:262] == b"ustar" else None


def _varint(data: mmap, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 0x7F and shift < 63:
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1


def _message(data: mmap, span: Value) -> Iterator[tuple[int, Value]]:
    """Yield the numbered fields of a protobuf message."""
    if not isinstance(span, slice):
        raise Damage("it is no tf.train.Example")
    at = span.start
    while at < span.stop:
        tag, at = _varint(data, at)
        field, wire_type = tag >> 3, tag & 7
        if wire_type in _FLOATS:
            yield field, _FLOATS[wire_type].unpack_from(data, at)[0]
            at += _FLOATS[wire_type].size
            continue
        number, at = _varint(data, at)
        if wire_type == _VARINT:
            yield field, number
        elif wire_type == _LENGTH_DELIMITED and at + number <= span.stop:
            yield field, slice(at, at + number)
            at += number
        else:
            raise Damage("it is no tf.train.Example")


def _values(data: mmap, feature: Value) -> Iterator[Value]:
    for kind, listed in _message(data, feature):
        if kind not in (BYTES_LIST, FLOAT_LIST, INT64_LIST):
            continue
        for _, value in _message(data, listed):
            if kind == BYTES_LIST or not isinstance(value, slice):
                yield value - (value >> 63 << 64) if isinstance(value, int) else value
                continue
            if kind == FLOAT_LIST:
                yield from struct.unpack_from(f"<{(value.stop - value.start) // 4}f", data, value.start)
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


def _tfrecord(data: mmap) -> Iterator[ForeignRecord]:
    at = 0
    while at < len(data):
        head = data[at : at + 12]
        stop = at + 16 + int.from_bytes(head[:8], "little")
        if len(head) == 12 and format_of(head) is None:
            raise Damage("its length is damaged")
        if stop > len(data):
            raise Damage("the shard is cut short")
        if crc_fields([crc32c(data[at + 12 : stop - 4])])[0] != data[stop - 4 : stop]:
            raise Damage("the checksum is wrong")
        try:
            yield ForeignRecord(at, stop, _example(data, slice(at + 12, stop - 4)))
        except IndexError, struct.error:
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
                if member.isreg() and stem and field and not _METADATA.match(member.name):
                    yield folder + slash + stem, field, member
            # The library stops without a word at a damaged header, and at a cut between members.
            if data[archive.offset : archive.offset + 512] != bytes(512):
                raise Damage("the shard is cut short, or a header is damaged")
    except tarfile.TarError as error:
        raise Damage(f"the shard is cut short or damaged ({error})") from None


def _tar(file: IO[bytes], data: mmap) -> Iterator[ForeignRecord]:
    for key, group in groupby(_members(file, data), lambda found: found[0]):
        members = [(field, member) for _, field, member in group]
        fields: dict[str, list[Value]] = {}
        for field, member in members:
            fields.setdefault(field, []).append(slice(member.offset_data, member.offset_data + member.size))
        yield ForeignRecord(members[0][1].offset, members[-1][1].offset_data + members[-1][1].size, fields, key)


def records(format: str, file: IO[bytes], data: mmap) -> Iterator[ForeignRecord]:
    """`data` maps `file`. Raises `Damage`."""
    return _tfrecord(data) if format == "tfrecord" else _tar(file, data)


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
