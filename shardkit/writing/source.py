"""Fetch and check the images, and any masks, of some rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from shardkit.errors import Fault
from shardkit.images import Recipe
from shardkit.images.common import Mask, Shape, Stored
from shardkit.manifest import Manifest
from shardkit.manifest.places import file_names
from shardkit.shards import Records, parts_of
from shardkit.storage import Root
from shardkit.writing.spool import Fields

_BATCH_BYTES = 1_500_000

Sample = Stored | tuple[bytes, Shape, Mask]
Outcomes = Iterator[tuple[int, Sample | Fault]]


@dataclass(frozen=True)
class Source:
    root: Root
    drop_prefix: str | None
    has_masks: bool
    shards: Records | None  # where the manifest is a dataset
    witnesses: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> "Source":
        shards = manifest.stored.shards.records() if manifest.stored else None
        return cls(manifest.root, manifest.drop_prefix, manifest.census.stored == "mask", shards)

    def samples(self, fields: Fields, recipe: Recipe) -> Outcomes:
        """Yield (position, sample or fault) in any order. The read is the existence check."""
        if self.shards:
            return self._stored(self.shards, fields.keys, recipe)
        return self._pairs(fields, recipe) if self.has_masks else self._images(fields.paths, recipe)

    def _images(self, paths: list[bytes], recipe: Recipe) -> Outcomes:
        positions, files, held = [], [], 0
        for at, data in self.root.read(file_names(paths, self.drop_prefix), self.witnesses):
            if not isinstance(data, bytes):
                yield at, data
                continue
            positions.append(at)
            files.append(data)
            held += len(data)
            if held > _BATCH_BYTES:
                yield from zip(positions, recipe.apply(files), strict=True)
                positions, files, held = [], [], 0
        yield from zip(positions, recipe.apply(files), strict=True)

    def _pairs(self, fields: Fields, recipe: Recipe) -> Outcomes:
        names = file_names(list(chain.from_iterable(zip(fields.paths, fields.labels, strict=True))), self.drop_prefix)
        waiting: dict[int, bytes | Fault] = {}
        for at, data in self.root.read(names, self.witnesses):
            waiting[at] = data
            if at ^ 1 not in waiting:
                continue
            image, mask = waiting.pop(at & ~1), waiting.pop(at | 1)
            if isinstance(image, Fault) or isinstance(mask, Fault):
                yield at // 2, image if isinstance(image, Fault) else Fault.MASK_MISSING
            else:
                yield at // 2, recipe.with_mask(image, None, mask)

    def _stored(self, shards: Records, keys: list[bytes], recipe: Recipe) -> Outcomes:
        """The images were decoded when they were stored, and their CRCs show that they are the same."""
        positions = count()
        for entries, records in shards.sweep(np.frombuffer(bytes.fromhex(b"".join(keys).decode()), shards.entry)):
            files, shapes = (
                parts_of(records, entries, "image"),
                entries[["format", "height", "width", "channels"]].tolist(),
            )
            made: Iterator[Sample | Fault] = (
                map(recipe.with_mask, files, shapes, parts_of(records, entries, "mask"))
                if self.has_masks
                else recipe.apply(files, shapes)
            )
            yield from ((next(positions), sample) for sample in made)
