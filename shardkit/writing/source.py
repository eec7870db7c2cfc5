"""Fetch and check the images, and any masks, of some rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from shardkit.errors import Fault
from shardkit.images import Recipe
from shardkit.images.common import RAW, Mask, Shape, Stored
from shardkit.manifest import Manifest
from shardkit.manifest.places import file_names
from shardkit.shards import Records, parts_of
from shardkit.storage import Root
from shardkit.writing.spool import Fields

_BATCH_BYTES = 1_000_000

Sample = Stored | tuple[bytes, Shape, Mask]
Outcomes = Iterator[tuple[int, Sample | Fault]]


@dataclass
class FileBatch:
    """Files as they were read, and the rows whose files could not be."""

    positions: list[int] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    shapes: list[Shape | None] | None = None  # where the images need no check
    faults: dict[int, Fault] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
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

    def samples(self, fields: Fields, recipe: Recipe) -> Outcomes:
        """Yield (position, sample or fault) in any order."""
        return chain.from_iterable(self._checked(batch, recipe) for batch in self.files(fields))

    def _checked(self, batch: FileBatch, recipe: Recipe) -> Outcomes:
        samples: Iterator[Sample | Fault]
        if self.has_masks:
            samples = recipe.with_masks(batch.images, batch.shapes, batch.masks)
        else:
            samples = recipe.apply(batch.images, batch.shapes)
        return chain(batch.faults.items(), zip(batch.positions, samples, strict=True))

    def files(self, fields: Fields) -> Iterator[FileBatch]:
        """Yield the rows' files in any order, in batches of bounded size. The read is the existence check."""
        if self.shards:
            return self._stored(self.shards, fields.keys)
        return self._pairs(fields) if self.has_masks else self._images(fields.paths)

    def _images(self, paths: list[bytes]) -> Iterator[FileBatch]:
        batch, held = FileBatch(), 0
        for at, data in self.root.read(file_names(paths, self.drop_prefix), self.witnesses):
            if not isinstance(data, bytes):
                batch.faults[at] = data
                continue
            batch.positions.append(at)
            batch.images.append(data)
            held += len(data)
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
            if isinstance(image, Fault) or isinstance(mask, Fault):
                batch.faults[row] = image if isinstance(image, Fault) else Fault.MASK_MISSING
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
            shapes = entries[["format", "height", "width", "channels"]].tolist()
            if self.is_checked:
                batch.shapes = shapes
            elif (entries["format"] == RAW).any():  # bare pixels say nothing of their shape
                batch.shapes = [shape if shape[0] == RAW else None for shape in shapes]
            done += len(entries)
            yield batch
