"""What a dataset holds already: its samples' addresses, and the hashes of their contents."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shardkit.dataset.hashes import Form, combined, forms_of, images_among, query_hashes, sample_hashes
from shardkit.dataset.index import Index
from shardkit.dataset.old_hashes import old_hashes
from shardkit.dataset.paths import Roots
from shardkit.dataset.shards import ShardReader
from shardkit.runtime.arrays import Array, hashes, repeated, sorted_together
from shardkit.runtime.progress import ProgressBar
from shardkit.schema.block import Block
from shardkit.schema.field import Field, FileField, PictureField, Schema
from shardkit.schema.sidecar import Sidecar
from shardkit.storage import Store


class Addressed:
    """Some rows, known by 64-bit hashes of where their images are, and of what they have in some `fields`."""

    def __init__(self, block: Block, rows: Array, roots: Roots, fields: list[Field]) -> None:
        self.paths, self.queries = roots.absolute(rows, block.paths), query_hashes(block)
        self.shown = hashes(self.paths).view(np.uint64)  # as far as a stored path shows it
        self.cells = {field: field.stored(block.cells[field.name]) for field in fields}
        self.values = {}
        for field, cells in self.cells.items():
            own = roots.absolute(rows, cells) if isinstance(field, FileField) else field.identities(cells)
            self.values[field] = hashes(own).view(np.uint64)
        # One image may be in many pairs, and each pair is a sample.
        pictures = (own for field, own in self.values.items() if isinstance(field, PictureField))
        self.addresses = combined(self.shown ^ self.queries, pictures)
        self.with_values = combined(self.addresses, self.values.values())


class StoredAddresses:
    """The addresses of all of a dataset's samples, in 16 bytes each."""

    def __init__(self, store: Store, index: Index, fields: list[Field]) -> None:
        self._shards, self._roots = ShardReader.of(store, index, *index.splits), Roots(index.roots)
        self.fields = fields
        self.addresses, self.with_values = (np.empty(len(self._shards), np.uint64) for _ in range(2))
        self.queried = [np.empty((0, 2), np.uint64)]  # `shown` and `queries` of the samples that have a query
        for start, own in zip(self._shards.starts, self._by_shard(), strict=False):
            place = slice(start, start + len(own.paths))
            self.addresses[place], self.with_values[place] = own.addresses, own.with_values
            self.queried.append(np.c_[own.shown, own.queries][own.queries > 0])
        self.addresses.sort()
        self.with_values.sort()

    def _by_shard(self) -> Iterator[Addressed]:
        for sidecar in self._shards.sidecars():
            block = sidecar.block(Schema(self.fields))
            yield Addressed(block, block.lines, self._roots, self.fields)

    @cached_property
    def repeated(self) -> Array:
        return repeated(self.addresses)

    def difference(self, rows: Addressed, row: int) -> tuple[Field, str]:
        """Return a field in which a row differs from the sample at its address, and that sample's cell."""
        for own in self._by_shard():
            for at in np.flatnonzero(own.addresses == rows.addresses[row]):
                field = next(one for one in self.fields if own.values[one][at] != rows.values[one][row])
                return field, own.cells[field][at]
        raise AssertionError("the address is stored")


class StoredContents:
    """The hashes of the images in some of a dataset's splits."""

    def __init__(self, store: Store, index: Index, splits: list[str], quiet: bool) -> None:
        self._shards, self._quiet = ShardReader.of(store, index, *splits), quiet

    def by_shard(self) -> Iterator[tuple[Sidecar, list[Form]]]:
        """Yield each sidecar with the forms in which its samples are known, the stored one first."""
        with ProgressBar("Comparing with the stored images", self._quiet) as bar:
            for number, sidecar in enumerate(self._shards.sidecars()):
                if "image_hash" in sidecar:
                    yield sidecar, forms_of(sidecar, self._shards.schema.files)
                else:
                    yield sidecar, old_hashes(self._shards, number, sidecar)
                bar.update(len(sidecar))

    def images(self) -> Iterator[Array]:
        return (images_among(forms) for _, forms in self.by_shard())

    def sorted_samples(self, fields: list[Field]) -> Array:
        """Return the hashes of each image together with some of its fields."""
        return sorted_together(sample_hashes(rows, form, fields) for rows, forms in self.by_shard() for form in forms)
