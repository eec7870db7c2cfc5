"""Fetch and check the images, and any masks, of some rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardkit.arrays import Array, pick
from shardkit.errors import FATAL, Fault
from shardkit.images import Recipe, jpeg_batches
from shardkit.images.common import OTHER, RAW, SHAPE, Mask, Shape, Stored
from shardkit.manifest import Manifest
from shardkit.manifest.places import file_names
from shardkit.shards import Records, parts_of
from shardkit.storage import Root
from shardkit.writing.spool import Fields

_BATCH_BYTES = 2_500_000  # enough crops to share NumPy's costs, and fewer than a disk reads ahead

Sample = Stored | tuple[bytes, Shape, Mask]


@dataclass
class FileBatch:
    """Files as they were read, and the rows whose files could not be."""

    positions: list[int] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    shapes: Array | None = None  # where some of the images need no check
    faults: dict[int, Fault] = field(default_factory=dict)


class SampleBatch(NamedTuple):
    """Images and masks as they are stored, and the rows that gave none."""

    positions: list[int]
    images: list[bytes]
    shapes: Array
    masks: list[Mask]
    faults: dict[int, Fault]


def _batch_of(samples: dict[int, Sample], faults: dict[int, Fault]) -> SampleBatch:
    images, shapes = [sample[0] for sample in samples.values()], [sample[1] for sample in samples.values()]
    masks = [sample[2] for sample in samples.values() if len(sample) == 3]
    return SampleBatch(list(samples), images, np.array(shapes, SHAPE), masks, faults)


def _batches_of(positions: list[int], outcomes: Iterator[Sample | Fault]) -> Iterator[SampleBatch]:
    """Yield several batches where converting has made the images larger."""
    samples: dict[int, Sample] = {}
    faults: dict[int, Fault] = {}
    held = 0
    for position, outcome in zip(positions, outcomes, strict=True):
        if isinstance(outcome, Fault):
            faults[position] = outcome
            continue
        samples[position] = outcome
        held += len(outcome[0])
        if held > _BATCH_BYTES:
            yield _batch_of(samples, faults)
            samples, faults, held = {}, {}, 0
    if samples or faults:
        yield _batch_of(samples, faults)


def _checked(files: FileBatch, recipe: Recipe) -> Iterator[SampleBatch]:
    """Pass on the images that are cleared in bulk and stay as they are, and take the others one by one."""
    shapes = jpeg_batches.cleared(files.images) if files.shapes is None else files.shapes
    if files.masks:
        yield _batch_of({}, files.faults)
        yield from _batches_of(files.positions, recipe.with_masks(files.images, shapes, files.masks))
        return
    is_kept = recipe.keeps(shapes["format"], shapes["height"], shapes["width"], shapes["channels"])
    if is_kept.all():
        yield SampleBatch(files.positions, files.images, shapes, [], files.faults)
        return
    kept, others = np.flatnonzero(is_kept).tolist(), np.flatnonzero(~is_kept).tolist()
    yield SampleBatch(pick(files.positions, kept), pick(files.images, kept), shapes[kept], [], files.faults)
    yield from _batches_of(pick(files.positions, others), recipe.apply(pick(files.images, others), shapes[others]))


class Source(NamedTuple):
    root: Root
    drop_prefix: str | None
    has_masks: bool
    shards: Records | None  # where the manifest is a dataset
    is_checked: bool  # that dataset's images have passed today's check
    witnesses: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> "Source":
        stored, has_masks = manifest.stored, manifest.census.stored == "mask"
        shards = stored.shards.records() if stored else None
        return cls(manifest.root, manifest.drop_prefix, has_masks, shards, bool(stored and stored.is_checked))

    def samples(self, fields: Fields, recipe: Recipe) -> Iterator[SampleBatch]:
        """Yield the rows' samples in any order, in batches of bounded size."""
        for files in self.files(fields):
            yield from _checked(files, recipe)

    def files(self, fields: Fields) -> Iterator[FileBatch]:
        """Yield the rows' files in any order, in batches of bounded size. The read is the existence check."""
        if self.shards:
            return self._stored(self.shards, fields.keys)
        return self._pairs(fields) if self.has_masks else self._images(fields.paths)

    def _images(self, paths: list[bytes]) -> Iterator[FileBatch]:
        batch, held = FileBatch(), 0
        for first, files in self.root.read_runs(file_names(paths, self.drop_prefix), self.witnesses):
            if isinstance(files, Fault):
                batch.faults[first] = files
                continue
            batch.positions += range(first, first + len(files))
            batch.images += files
            held += sum(map(len, files))
            if held > _BATCH_BYTES:
                yield batch
                batch, held = FileBatch(), 0
        yield batch

    def _pairs(self, fields: Fields) -> Iterator[FileBatch]:
        names = file_names(list(chain.from_iterable(zip(fields.paths, fields.labels, strict=True))), self.drop_prefix)
        waiting: dict[int, bytes | Fault] = {}
        batch, held = FileBatch(), 0
        for at, data in self.root.read(names, self.witnesses):
            waiting[at] = data
            row = at // 2
            if 2 * row not in waiting or 2 * row + 1 not in waiting:
                continue
            image, mask = waiting.pop(2 * row), waiting.pop(2 * row + 1)
            if isinstance(image, Fault):
                batch.faults[row] = image
                continue
            if isinstance(mask, Fault):
                batch.faults[row] = mask if mask in FATAL else Fault.MASK_MISSING
                continue
            batch.positions.append(row)
            batch.images.append(image)
            batch.masks.append(mask)
            held += len(image) + len(mask)
            if held > _BATCH_BYTES:
                yield batch
                batch, held = FileBatch(), 0
        yield batch

    def _stored(self, shards: Records, keys: list[bytes]) -> Iterator[FileBatch]:
        """An image that was checked when it was stored needs no check again: its CRC shows that it is the same."""
        done = 0
        for entries, records in shards.sweep(np.frombuffer(bytes.fromhex(b"".join(keys).decode()), shards.entry)):
            batch = FileBatch(list(range(done, done + len(entries))), parts_of(records, entries, "image"))
            if self.has_masks:
                batch.masks = parts_of(records, entries, "mask")
            batch.shapes = entries[["format", "height", "width", "channels"]].astype(SHAPE)
            if not self.is_checked:  # raw pixels have nothing to check, and say nothing of their shape
                batch.shapes["format"][entries["format"] != RAW] = OTHER
            done += len(entries)
            yield batch
