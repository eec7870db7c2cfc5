"""`shardkit info`: what a dataset holds, from its index and sidecars alone."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from shardkit import sidecar
from shardkit.arrays import Array
from shardkit.catalog import Index, choose_split, load_index
from shardkit.images.common import FORMAT_NAMES
from shardkit.shards import ShardSet
from shardkit.storage import Location, Options, Store, connect
from shardkit.text import counted, excerpt, human_size

_BINS, _BAR, _RARE, _SHOWN, _EXTREMES = 10, 30, 12, 200, 4
Bin = tuple[int, int, int]  # least, greatest, count


@dataclass(frozen=True)
class Spread:
    min: int
    median: int
    max: int
    histogram: list[Bin]

    @classmethod
    def of(cls, counts: Counter[int]) -> "Spread":
        values, times = np.array(sorted(counts.items())).T
        least, greatest = int(values[0]), int(values[-1])
        step = -(-(greatest - least + 1) // _BINS)
        totals = np.bincount((values - least) // step, times).astype(np.int64).tolist()
        bins = [
            (low, min(low + step - 1, greatest), total)
            for low, total in zip(range(least, greatest + 1, step), totals, strict=True)
        ]
        return cls(least, int(values[np.cumsum(times).searchsorted(times.sum() / 2)]), greatest, bins)

    def lines(self, title: str, with_bars: bool = True) -> list[str]:
        if self.min == self.max:
            return [f"{title}: {self.min:,}"]
        most = max(count for _, _, count in self.histogram)
        bars = [
            f"  {bin_name(low, high):>13} {count:>11,} {'#' * -(-count * _BAR // most)}".rstrip()
            for low, high, count in self.histogram
        ]
        return [f"{title}: {self.min:,} to {self.max:,}, median {self.median:,}", *bars * with_bars]


def bin_name(low: int, high: int) -> str:
    return f"{low}" if low == high else f"{low}-{high}"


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

    def rarest(self, count: int) -> list[tuple[str, int]]:
        return sorted(self.frequencies.items(), key=lambda pair: pair[::-1])[:count]

    def lines(self, labels: str) -> list[str]:
        lines = [f"Images: {', '.join(f'{count:,} {name}' for name, count in self.images.items())}"]
        lines += self.height.lines("Height", with_bars=False) + self.width.lines("Width")
        lines += self.label_length.lines("Label length") if self.label_length else []
        noun = {"text": "characters", "class": "classes", "mask": "mask values"}[labels]
        if rare := self.rarest(_RARE):
            listed = ", ".join(f"{excerpt(name, 30)} {count:,}" for name, count in rare)
            lines.append(f"{len(self.frequencies):,} {noun} in use; the rarest: {listed}")
        if self.rejects:
            lines.append(f"Rejected: {', '.join(f'{count:,} {reason}' for reason, count in self.rejects.items())}")
        return lines


@dataclass(frozen=True)
class Info:
    location: str
    labels: str
    alphabet: str
    classes: list[str] | None
    count: int
    bytes: int
    splits: dict[str, SplitInfo]

    def __str__(self) -> str:
        lines = [
            f"{self.location}: {counted(self.count, 'sample')}, {human_size(self.bytes)}, labelled with {self.labels}"
        ]
        if self.labels == "text":
            lines.append(
                f"Alphabet: {counted(len(self.alphabet), 'character')} and the blank: {excerpt(self.alphabet, _SHOWN)}"
            )
        for name, split in self.splits.items():
            files = f"{counted(split.shards, f'{split.format} shard')}, {human_size(split.bytes)}"
            lines += [
                "",
                f"{name}: {counted(split.count, 'sample')} in {files}",
                *(f"  {line}" for line in split.lines(self.labels)),
            ]
        return "\n".join(lines)


@dataclass
class _Tally:
    counts: dict[str, Counter[int]] = field(default_factory=dict)
    names: Counter[str] = field(default_factory=Counter)
    extremes: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # (value, position)

    def add(self, other: "_Tally") -> None:
        self.names.update(other.names)
        for name, counts in other.counts.items():
            self.counts.setdefault(name, Counter()).update(counts)
        for name, found in other.extremes.items():
            self.extremes[name] = sorted(self.extremes.get(name, []) + found, key=lambda pair: -pair[0])[:_EXTREMES]


def frequencies(values: Array) -> Counter[int]:
    counts = np.bincount(values)
    present = np.flatnonzero(counts)
    return Counter(dict(zip(present.tolist(), counts[present].tolist(), strict=True)))


def _tally(shards: ShardSet, labels: str, number: int) -> _Tally:
    [columns] = shards.sidecars([number])
    tally = _Tally({name: frequencies(columns[name]) for name in ("height", "width", "format")})
    ranked = {"widest": columns["width"].astype(np.int32), "tallest": columns["height"].astype(np.int32)}
    ranked["narrowest"] = -ranked["widest"]
    if labels == "text":
        points, lengths = sidecar.characters(columns)
        tally.counts |= {"label_length": frequencies(lengths), "character": frequencies(points)}
        ranked["longest label"] = lengths.astype(np.int32)
    elif labels == "class":
        tally.names.update(sidecar.strings(columns, "label"))
    else:
        tally.names.update(
            {str(value): count for value, count in enumerate(sidecar.mask_values(columns).tolist()) if count}
        )
    for name, values in ranked.items():
        for _ in range(min(_EXTREMES, len(values))):
            at = int(values.argmax())
            tally.extremes.setdefault(name, []).append((int(values[at]), int(shards.starts[number]) + at))
            values[at] = -(2**31)
    return tally


def _split_info(store: Store, index: Index, name: str) -> SplitInfo:
    split, total = index.splits[name], _Tally()
    shards = ShardSet(store, split.shards, index.labels)
    with ThreadPoolExecutor(4 if store.is_local else 8) as pool:
        for tally in pool.map(partial(_tally, shards, index.labels), range(len(split.shards))):
            total.add(tally)
    counts = total.counts
    return SplitInfo(
        format=split.format,
        count=split.count,
        shards=len(split.shards),
        bytes=sum(shard.size for shard in split.shards),
        images={FORMAT_NAMES[form]: count for form, count in sorted(counts["format"].items())},
        height=Spread.of(counts["height"]),
        width=Spread.of(counts["width"]),
        label_length=Spread.of(counts["label_length"]) if index.labels == "text" else None,
        frequencies=dict(total.names) or {chr(point): count for point, count in sorted(counts["character"].items())},
        rejects=dict(sum((Counter(run.rejects) for run in index.runs if run.split == name), Counter[str]())),
        extremes={title: [position for _, position in found] for title, found in total.extremes.items()},
    )


def describe(store: Store, index: Index, split: str | None) -> Info:
    names = [choose_split(store, index, split)] if split else index.splits
    splits = {name: _split_info(store, index, name) for name in names}
    count, size = sum(one.count for one in splits.values()), sum(one.bytes for one in splits.values())
    return Info(str(store), index.labels, "".join(index.alphabet), index.classes, count, size, splits)


def info(location: Location, split: str | None = None, *, storage_options: Options = None) -> Info:
    """Describe every split, or one. No shard is read."""
    store = connect(location, storage_options)
    return describe(store, load_index(store), split)
