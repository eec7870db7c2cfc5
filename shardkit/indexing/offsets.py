"""The text indexes that DALI and the tfrecord package read."""

import re
from collections.abc import Iterable

from shardkit.catalog import Index, Split
from shardkit.formats import tar
from shardkit.formats.foreign import Record
from shardkit.reading.labels import Labelling
from shardkit.sidecar import Columns, strings

_UNSAFE = re.compile(r"[^!-~]")  # DALI splits at white space, and reads ASCII


def line(record: Record) -> str:
    if not record.key:
        return f"{record.start} {record.stop - record.start}\n"
    members = (
        f"{_UNSAFE.sub('_', field)} {span.start} {span.stop - span.start} {_UNSAFE.sub('_', f'{record.key}.{field}')}"
        for field, spans in record.fields.items()
        for span in spans
        if isinstance(span, slice)
    )
    return " ".join(members) + "\n"


def text(format: str, lines: Iterable[str]) -> bytes:
    listed = list(lines)
    return "".join([f"v1.2 {len(listed)}\n"] * (format == "webdataset") + listed).encode()


def _own_records(index: Index, split: Split, columns: Columns) -> Iterable[Record]:
    starts, stops = columns["offset"].tolist(), (columns["offset"] + columns["length"]).tolist()
    if split.format == "tfrecord":
        return (Record(start, stop, {}) for start, stop in zip(starts, stops, strict=True))
    first = (columns["image_offset"] + columns["image_length"]).astype(int) - 512
    label, second = (
        {"text": "txt", "class": "cls", "mask": tar.MASK_EXTENSION}[index.labels],
        _label_sizes(index, columns),
    )
    places = zip(
        starts, columns["row"].tolist(), first.tolist(), tar.second_member(first).tolist(), second, strict=True
    )
    return (
        Record(
            0,
            0,
            {split.image_extension: [slice(at + 512, at + 512 + size)], label: [slice(at + gap, at + gap + more)]},
            f"{row:010d}",
        )
        for at, row, size, gap, more in places
    )


def _label_sizes(index: Index, columns: Columns) -> list[int]:
    if index.labels != "class":
        sizes: list[int] = columns["mask_length" if index.labels == "mask" else "label_length"].tolist()
        return sizes
    class_id = Labelling.of(index).class_id
    return [len(str(class_id(name))) for name in strings(columns, "label")]


def of_own_shard(index: Index, split: Split, columns: Columns) -> bytes:
    """Return the index of a shard that shardkit wrote, from its sidecar alone."""
    return text(split.format, map(line, _own_records(index, split, columns)))
