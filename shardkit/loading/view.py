"""The samples that a loader uses, in memory: about 50 bytes each, their labels, and the columns that it needs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.failures import SampleFailure
from shardkit.loading.geometry import Geometry
from shardkit.loading.options import LoaderOptions, Mixture, OpenSplit
from shardkit.runtime.arrays import Array, bounds
from shardkit.runtime.display import counted, excerpt, logger
from shardkit.schema.block import PackedTexts
from shardkit.schema.field import FileField, LabelLimits
from shardkit.schema.sidecar import Sidecar


class BatchRequest(NamedTuple):
    """All that a decoder needs to build some consecutive batches of one rank, as one."""

    epoch: int
    sizes: list[int]  # of the batches
    entries: Array
    sources: Array  # each sample's split in the mixture
    indices: Array  # and its position there
    draws: Array  # and the number that seeds its transform
    cells: dict[str, PackedTexts]
    records: list[bytes] | None  # if they were fetched ahead
    step: int = 0  # of the first batch, in its epoch


def _time_steps(options: LoaderOptions, sidecar: Sidecar) -> Array | int:
    """Return the time steps that the model has for each of a shard's images."""
    if not callable(options.time_steps):
        return options.time_steps or 0
    widths = Geometry(options.size, 1, options.max_width, options.padded_width).widths(
        sidecar["height"], sidecar["width"]
    )
    distinct, which = np.unique(widths, return_inverse=True)
    steps = np.array([options.time_steps(width) for width in distinct.tolist()])
    if steps.dtype.kind not in "iuf":
        raise UsageError(f"time_steps must return a number for each width; got {steps[0]!r}")
    return steps[which]


class View:
    """A mixture's samples, split after split, less those that the options leave out. They are numbered from 0."""

    def __init__(self, mixture: Mixture, options: LoaderOptions) -> None:
        self.mixture, self.splits = mixture, mixture.splits
        time_steps = partial(_time_steps, options) if options.time_steps else None
        self.limits = LabelLimits(options.max_label_length, time_steps)
        self.counts: list[int] = []  # for each split
        self.emptied: list[int] = []  # for each split, the samples left out as their labels are stripped to nothing
        # Whether much of it is stored as the manifests list it, which may be class by class.
        self.is_in_manifest_order = False
        self.columns = list(filter(options.has_in_batch, mixture.schema.columns.values()))  # that a batch has
        self.skipped_for: set[str] = set()  # the columns whose missing values have left samples out
        self._load(options)
        if self.limits.left_out or self.limits.stripped:
            logger.warning("shardkit: %s", self._summary())
        channels = options.channels or self.extent("channels")[1]
        self.geometry = Geometry(options.size, channels, options.max_width, options.padded_width, options.pad_value)
        self.shape = self._common_shape(options)
        self.is_local = all(split.shards.store.is_local for split in self.splits)
        self.shards = [shard for split in self.splits for shard in split.shards.shards]
        self.sample_bytes = sum(shard.size for shard in self.shards) // sum(shard.count for shard in self.shards)
        self.first_samples = bounds(np.array(self.counts))
        self._first_shards = bounds(np.array([len(split.shards.names) for split in self.splits]))
        self._shard_starts = np.concatenate([split.shards.starts[:-1] for split in self.splits])

    def _usable(self, split: OpenSplit, sidecar: Sidecar, options: LoaderOptions) -> Array | None:
        """Return the records of a shard that the loader uses, or None for all of them."""
        usable = split.schema.label.usable(sidecar, self.limits)
        for field in self.columns:
            has_value = sidecar[f"{field.name}_length"] > 0
            if has_value.all():
                continue
            usable = np.arange(len(sidecar)) if usable is None else usable
            lacking = usable[~has_value[usable]]
            if options.skip_missing:
                usable = usable[has_value[usable]]
                self.limits.left_out += Counter(missing=len(lacking))
                self.skipped_for.add(field.key)
            elif len(lacking) and field.needs_value and not options.transform:  # which may fill it in
                raise UsageError(field.lacked_by(excerpt(sidecar.cells("path")[lacking[0]])))
        return usable

    def _load(self, options: LoaderOptions) -> None:
        entries = np.empty(sum(len(split.shards) for split in self.splits), self.splits[0].shards.entry_type)
        columns = self.mixture.schema.columns.values() if options.transform else self.columns
        names = [field.name for field in columns if not isinstance(field, FileField)]
        names += ["path"] if options.asks_for("path") else []
        sizes = {name: np.empty(len(entries), np.uint32) for name in names}  # the label's are in the entries
        held, pieces = 0, {name: list[bytes]() for name in ("label", *names)}
        for split in self.splits:
            split.shards.confirm_present()
            first, rises = held, 0
            for shard, sidecar in enumerate(split.shards.sidecars()):
                usable = self._usable(split, sidecar, options)
                count, wanted = (len(sidecar), slice(None)) if usable is None else (len(usable), usable)
                split.shards.entries(shard, sidecar, wanted, entries[held:][:count])
                for name in names:
                    sizes[name][held:][:count] = sidecar[f"{name}_length"][wanted]
                held += count
                rises += int(np.count_nonzero(sidecar["row"][1:] > sidecar["row"][:-1]))
                for name, own in pieces.items():
                    cells = sidecar.cells(name) if usable is None else sidecar.cells(name).take(usable)
                    own.append(bytes(cells.data))  # a copy, which does not keep the whole sidecar in memory
            self.counts.append(held - first)
            self.emptied.append(self.limits.left_out["empty"] - sum(self.emptied))
            if held == first:
                raise UsageError(f"no sample of {split.shards.store} is left: {self._summary()}")
            # In a shuffled shard half of the rows are later ones than their neighbour. The margin is far beyond chance.
            neighbours = len(split.shards) - len(split.shards.shards)
            self.is_in_manifest_order |= rises > neighbours / 2 + 2 * neighbours**0.5
        self.entries = entries[:held]
        sizes["label"] = entries["label_length"]
        self._cells = {name: PackedTexts(b"".join(pieces.pop(name)), sizes[name][:held]) for name in list(pieces)}

    def _common_shape(self, options: LoaderOptions) -> tuple[int | None, int | None]:
        """Return the height and the width that all batches have, with None for a side that may vary."""
        if options.size:
            return options.size[0], options.size[1] or options.padded_width
        if options.transform:
            return None, None
        height, width = (least if least == most else None for least, most in map(self.extent, ("height", "width")))
        return height, width

    def sidecars(self) -> Iterator[Sidecar]:
        for split in self.splits:
            yield from split.shards.sidecars()

    def _summary(self) -> str:
        left_out, stripped = self.limits.left_out, self.limits.stripped
        reasons = {
            "unknown": "with unknown characters",
            "empty": "with nothing but unknown characters",
            "too_long": "with too long a label",
            "missing": "with a missing value",
        }
        parts = [f"left out {counted(count, 'sample')} {reasons[why]}" for why, count in left_out.items()]
        if stripped:
            commonest = "".join(character for character, _ in stripped.most_common(10))
            parts.append(f"stripped {counted(stripped.total(), 'unknown character')}, mostly {commonest!r}")
        return "; ".join(parts)

    def extent(self, column: str) -> tuple[int, int]:
        """Return the least and the greatest stored "height", "width" or "channels"."""
        return int(self.entries[column].min()), int(self.entries[column].max())

    def widths(self, samples: Array | slice) -> Array:
        """Return the widths that some samples have in a batch."""
        return self.geometry.widths(self.entries["height"][samples], self.entries["width"][samples])

    def request(self, epoch: int, samples: Array, records: list[bytes] | None = None) -> BatchRequest:
        """Ask for one batch. A sample draws by its index, so it keeps its random numbers whatever is left out."""
        entries = self.entries.take(samples)
        sources = self.first_samples.searchsorted(samples, "right") - 1
        indices = self._shard_starts[self._first_shards[sources] + entries["shard"]] + entries["record"]
        cells = {name: texts.take(samples) for name, texts in self._cells.items()}
        return BatchRequest(epoch, [len(samples)], entries, sources.astype(np.int32), indices, indices, cells, records)

    @contextmanager
    def naming(self, request: BatchRequest) -> Iterator[None]:
        """Turn the failure of one of a request's samples into an error that names it."""
        try:
            yield
        except SampleFailure as failure:
            entry, shards = request.entries[failure.position], self.splits[request.sources[failure.position]].shards
            [sidecar] = shards.sidecars([entry["shard"]])
            sample = f"{sidecar.cells('path')[entry['record']]!r} (index {request.indices[failure.position]})"
            record = f"{shards.store.locate(shards.names[entry['shard']])}, record {entry['record']}"
            raise failure.error(sample, record) from failure.cause
