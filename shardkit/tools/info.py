"""`shardkit info` and `shardkit ls`: what a dataset holds, from its index and sidecars alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import InitVar, dataclass
from functools import partial

import numpy as np

from shardkit.dataset.index import Index, chosen_splits, load_index, rejects_of
from shardkit.dataset.shards import ShardReader
from shardkit.images.common import FORMAT_NAMES
from shardkit.runtime.arrays import Array, frequencies
from shardkit.runtime.display import counted, excerpt, human_size, json_line, json_string, printable
from shardkit.schema.field import Field
from shardkit.storage import Location, StorageOptions, Store, connect
from shardkit.tools.column_info import ColumnInfo, json_keys

_BINS, _BAR, _RARE, _EXTREMES = 10, 30, 12, 4
Bin = tuple[int, int, int]  # least, greatest, count


@dataclass(frozen=True)
class Spread:
    min: int
    median: int
    max: int
    histogram: list[Bin]

    @classmethod
    def of(cls, counts: Counter[int]) -> Spread:
        values, times = np.array(sorted(counts.items())).T
        least, greatest = int(values[0]), int(values[-1])
        step = math.ceil((greatest - least + 1) / _BINS)
        totals = np.bincount((values - least) // step, times).astype(np.int64).tolist()
        lows = range(least, greatest + 1, step)
        bins = [(low, min(low + step - 1, greatest), total) for low, total in zip(lows, totals, strict=True)]
        return cls(least, int(values[np.cumsum(times).searchsorted(times.sum() / 2)]), greatest, bins)

    def lines(self, title: str, with_bars: bool = True) -> list[str]:
        if self.min == self.max:
            return [f"{title}: {self.min:,}"]
        lines = [f"{title}: {self.min:,} to {self.max:,}, median {self.median:,}"]
        if with_bars:
            lines += [f"  {name:>13} {count:>11,} {'#' * length}".rstrip() for name, count, length in self.bars(_BAR)]
        return lines

    def bars(self, longest: int) -> Iterator[tuple[str, int, int]]:
        """Yield each bin's name, its count and the length of its bar."""
        most = max(count for _, _, count in self.histogram)
        for low, high, count in self.histogram:
            yield f"{low}" if low == high else f"{low}-{high}", count, math.ceil(count * longest / most)


@dataclass(frozen=True)
class SplitInfo:
    format: str
    count: int
    shards: int
    bytes: int
    images: dict[str, int]  # by format
    height: Spread
    width: Spread
    label_length: Spread | None  # in characters
    frequencies: dict[str, int]  # of each character, class, or value that a mask has
    rejects: dict[str, int]
    extremes: dict[str, list[int]]  # positions of samples
    label_range: tuple[float, float] | None  # where the labels are numbers
    columns: dict[str, ColumnInfo]

    def rarest(self, count: int) -> list[tuple[str, int]]:
        return sorted(self.frequencies.items(), key=lambda pair: pair[::-1])[:count]

    def lines(self, label: Field) -> list[str]:
        lines = [f"Images: {', '.join(f'{count:,} {name}' for name, count in self.images.items())}"]
        lines += self.height.lines("Height", with_bars=False) + self.width.lines("Width")
        lines += self.label_length.lines("Label length") if self.label_length else []
        if rare := self.rarest(_RARE):
            listed = ", ".join(f"{excerpt(name, 30)} {count:,}" for name, count in rare)
            lines.append(f"{len(self.frequencies):,} {label.counted_noun} in use; the rarest: {listed}")
        if self.label_range:
            lines.append("Label: {} to {}".format(*self.label_range))
        lines += [f"Column {excerpt(name)}: {own}" for name, own in self.columns.items()]
        if self.rejects:
            lines.append(f"Rejected: {', '.join(f'{count:,} {reason}' for reason, count in self.rejects.items())}")
        return lines


@dataclass
class Info:
    location: str
    labels: str
    alphabet: str
    classes: list[str] | None
    count: int
    bytes: int
    splits: dict[str, SplitInfo]
    label: InitVar[Field]  # for the text alone, and so not in --json

    def __post_init__(self, label: Field) -> None:
        self._label = label

    def __str__(self) -> str:
        size = f"{counted(self.count, 'sample')}, {human_size(self.bytes)}"
        lines = [f"{self.location}: {size}, labelled with {self.labels}", *self._label.overview()]
        for name, split in self.splits.items():
            files = f"{counted(split.shards, f'{split.format} shard')}, {human_size(split.bytes)}"
            lines += ["", f"{name}: {counted(split.count, 'sample')} in {files}"]
            lines += [f"  {line}" for line in split.lines(self._label)]
        return "\n".join(lines)


def _highest(values: Array, first: int) -> list[tuple[int, int]]:
    """Return a shard's few highest values, each with its sample's position in the split."""
    values, found = values.astype(np.int32), []
    for _ in range(min(_EXTREMES, len(values))):
        at = int(values.argmax())
        found.append((int(values[at]), first + at))
        values[at] = -(2**31)
    return found


class _ShardInfo:
    def __init__(self, shards: ShardReader, number: int) -> None:
        [sidecar], label = shards.sidecars([number]), shards.schema.label
        columns = {name: sidecar[name] for name in ("height", "width", "format")}
        ranked = {"widest": sidecar["width"], "tallest": sidecar["height"], "narrowest": -sidecar["width"].astype(int)}
        if (label_lengths := label.lengths(sidecar)) is not None:
            columns["label_length"] = ranked["longest label"] = label_lengths
        self.counts = {name: frequencies(values) for name, values in columns.items()}
        self.extremes = {title: _highest(values, int(shards.starts[number])) for title, values in ranked.items()}
        self.values = label.count(sidecar)
        self.fields = [ColumnInfo.of(field, sidecar, counts=field is not label) for field in shards.schema.fields]


def _split_info(store: Store, index: Index, name: str) -> SplitInfo:
    split, shards = index.splits[name], ShardReader.of(store, index, name)
    counts, values = defaultdict[str, Counter[int]](Counter), Counter[str]()
    extremes = defaultdict[str, list[tuple[int, int]]](list)
    label, *columns = fields = [ColumnInfo(field.type_name, frequencies={}) for field in index.schema.fields]
    with ThreadPoolExecutor(4 if store.is_local else 8) as pool:
        for shard in pool.map(partial(_ShardInfo, shards), range(len(split.shards)), buffersize=16):
            values.update(shard.values)
            for whole, part in zip(fields, shard.fields, strict=True):
                whole.add(part)
            for column, own in shard.counts.items():
                counts[column].update(own)
            for title, found in shard.extremes.items():
                extremes[title] = sorted(extremes[title] + found, key=lambda pair: -pair[0])[:_EXTREMES]
    return SplitInfo(
        format=split.format,
        count=split.count,
        shards=len(split.shards),
        bytes=sum(shard.size for shard in split.shards),
        images={FORMAT_NAMES[image_format]: count for image_format, count in sorted(counts["format"].items())},
        height=Spread.of(counts["height"]),
        width=Spread.of(counts["width"]),
        label_length=Spread.of(counts["label_length"]) if "label_length" in counts else None,
        frequencies={value: values[value] for value in index.schema.label.in_order(values)},
        rejects=dict(rejects_of(index.runs_of(name))),
        extremes={title: [position for _, position in found] for title, found in extremes.items()},
        label_range=None if label.min is None or label.max is None else (label.min, label.max),
        columns=dict(zip(index.schema.columns, columns, strict=True)),
    )


def describe(store: Store, index: Index, split: str | None) -> Info:
    splits = {name: _split_info(store, index, name) for name in chosen_splits(store, index, split)}
    count, size = sum(one.count for one in splits.values()), sum(one.bytes for one in splits.values())
    keys = index.schema.to_index()
    alphabet = "".join(keys["alphabet"])
    return Info(str(store), keys["labels"], alphabet, keys["classes"], count, size, splits, index.schema.label)


def info(location: Location, split: str | None = None, *, storage_options: StorageOptions = None) -> Info:
    """Describe every split, or one. No shard is read."""
    store = connect(location, storage_options)
    return describe(store, load_index(store), split)


def listing(location: Location, split: str | None = None, storage_options: StorageOptions = None) -> Iterator[str]:
    """Yield a line of JSON for each sample of a split, or of all splits, in stored order."""
    store = connect(location, storage_options)
    index = load_index(store)
    label = index.schema.label
    for name in chosen_splits(store, index, split):
        shards = ShardReader.of(store, index, name)
        for number, sidecar in enumerate(shards.sidecars()):
            paths = map(json_string, sidecar.cells("path").tolist())
            labels = map(
                str.__add__, map(label.to_json, sidecar.texts("label")), json_keys(index.schema, sidecar), strict=True
            )
            place = json_line({"split": name, "shard": shards.shards[number].name})[1:-1]
            facts = (sidecar[column].tolist() for column in ("row", "height", "width", "format", "image_length"))
            rows = enumerate(zip(paths, labels, *facts, strict=True), int(shards.starts[number]))
            for at, (path, keys, row, height, width, image_format, size) in rows:
                line = (
                    f'{{"row": {row}, "path": {path}, {keys}, "height": {height}, "width": {width}, '
                    f'"format": "{FORMAT_NAMES[image_format]}", "bytes": {size}, "index": {at}, {place}}}'
                )
                yield printable(line) + "\n"
