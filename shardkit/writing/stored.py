"""What a dataset holds already: its samples' addresses, and the hashes of their contents."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shardkit.dataset.hashes import Form, forms_of, images_among, query_hashes, sample_hashes
from shardkit.dataset.index import Index
from shardkit.dataset.old_hashes import old_hashes
from shardkit.dataset.paths import Roots
from shardkit.dataset.shards import ShardReader
from shardkit.runtime.arrays import Array, hashes, repeated, sorted_together
from shardkit.runtime.progress import ProgressBar
from shardkit.schema.block import Block
from shardkit.schema.field import FileField, Schema
from shardkit.schema.sidecar import Sidecar
from shardkit.storage import Store


class Addressed:
    """Some rows, known by 64-bit hashes of where their images are."""

    def __init__(self, block: Block, rows: Array, roots: Roots, schema: Schema) -> None:
        self.paths, self.labels, self.queries = roots.absolute(rows, block.paths), block.labels, query_hashes(block)
        self.shown = hashes(self.paths).view(np.uint64)  # as far as a stored path shows it
        self.addresses = self.shown ^ self.queries
        labels = roots.absolute(rows, block.labels) if isinstance(schema.label, FileField) else block.labels
        self.with_labels = self.addresses * np.uint64(1_000_003) + hashes(labels).view(np.uint64)


class StoredAddresses:
    """The addresses of all of a dataset's samples, in 16 bytes each."""

    def __init__(self, store: Store, index: Index) -> None:
        self._shards, self._roots = ShardReader.of(store, index, *index.splits), Roots(index.roots)
        self.addresses, self.with_labels = (np.empty(len(self._shards), np.uint64) for _ in range(2))
        self.queried = [np.empty((0, 2), np.uint64)]  # `shown` and `queries` of the samples that have a query
        for start, own in zip(self._shards.starts, self._by_shard(), strict=False):
            place = slice(start, start + len(own.paths))
            self.addresses[place], self.with_labels[place] = own.addresses, own.with_labels
            self.queried.append(np.c_[own.shown, own.queries][own.queries > 0])
        self.addresses.sort()
        self.with_labels.sort()

    def _by_shard(self) -> Iterator[Addressed]:
        for sidecar in self._shards.sidecars():
            block = sidecar.block(self._shards.schema)
            yield Addressed(block, block.lines, self._roots, self._shards.schema)

    @cached_property
    def repeated(self) -> Array:
        return repeated(self.addresses)

    def label_of(self, address: np.uint64) -> str:
        return next(own.labels[at] for own in self._by_shard() for at in np.flatnonzero(own.addresses == address))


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

    def sorted_samples(self) -> Array:
        """Return the hashes of each image together with its label."""
        schema = self._shards.schema
        return sorted_together(sample_hashes(rows, form, schema) for rows, forms in self.by_shard() for form in forms)
