"""`shardkit.open` and `shardkit.mix`, and what they return: samples one by one, and the three loaders."""

import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack, cast

from shardkit.alphabet import Alphabet
from shardkit.dataset.index import Index, choose_split, load_index
from shardkit.dataset.sample import Sample as Sample, StoredImage
from shardkit.dataset.shards import ShardReader
from shardkit.errors import UsageError
from shardkit.images.common import FORMAT_NAMES, JPEG, PNG
from shardkit.loading.options import LoaderKeywords, LoaderOptions, Mixture, OpenSplit, SampleKeywords
from shardkit.runtime.arrays import Array
from shardkit.runtime.validation import one_of
from shardkit.schema.field import Field, FileField, Schema, TextOptions
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.spelling import FORMS, Form
from shardkit.storage import Location, StorageOptions, Store, connect

if TYPE_CHECKING:
    from shardkit.adapters.torch_dataset import TorchDataset
    from shardkit.loading.loader import Loader

_CACHED_BYTES = 1_000_000_000


class Loadable:
    """A dataset or a mix. Its loaders take the same options and give the same pixels. See docs/training.md."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture

    def __len__(self) -> int:
        return self.mixture.samples_per_epoch or sum(len(split.shards) for split in self.mixture.splits)

    @property
    def alphabet(self) -> Alphabet | None:
        """What numbers the characters; None unless the labels are text."""
        return self.mixture.schema.label.alphabet

    @property
    def classes(self) -> list[str] | None:
        """The class names by id, if the labels are names."""
        return self.mixture.schema.label.classes

    @property
    def columns(self) -> dict[str, str]:
        """The type of each column, by its name."""
        return dict(self.mixture.schema.column_types)

    def classes_of(self, column: str) -> list[str] | None:
        """Return the class names by id in a column of the type class or multilabel, if it has names."""
        one_of("column", column, tuple(self.columns))
        return self.mixture.schema.columns[column].classes

    def batches(self, batch_size: int, **options: Unpack[LoaderKeywords]) -> Loader:
        """Return an iterable of batches of NumPy arrays, with `len`. Each pass is a new epoch. Keras takes it."""
        from shardkit.adapters.numpy import NumpyLoader  # only the loaders need OpenCV

        return NumpyLoader(self.mixture, LoaderOptions.parse(batch_size, options))

    def torch_loader(self, batch_size: int, *, pin_memory: bool = False, **options: Unpack[LoaderKeywords]) -> Loader:
        """As `batches`, with torch tensors and NCHW images. `text` is a list."""
        from shardkit.adapters.torch import TorchLoader

        return TorchLoader(self.mixture, replace(LoaderOptions.parse(batch_size, options), pin_memory=pin_memory))

    def torch_dataset(self, **options: Unpack[SampleKeywords]) -> TorchDataset:
        """Return a map-style dataset with the loaders' pixels, for a trainer or a DataLoader. It has `collate`."""
        from shardkit.adapters.torch_dataset import TorchDataset

        return TorchDataset(self.mixture, options)

    def tf_dataset(self, batch_size: int, **options: Unpack[LoaderKeywords]) -> Any:
        """As `batches`, as a `tf.data.Dataset`. Its `loader` attribute holds the position."""
        from shardkit.adapters.tensorflow import tf_dataset

        return tf_dataset(self.mixture, LoaderOptions.parse(batch_size, options))


def _values(field: Field, sidecar: Sidecar, entries: Array, files: dict[str, list[bytes]]) -> list[Any]:
    """Return some samples' values in a column."""
    if isinstance(field, FileField):
        return [data or None for data in files[field.file]]
    cells = map(sidecar.cells(field.name).__getitem__, entries["record"].tolist())
    return [field.value(cell) if cell else None for cell in cells]


class Mix(Loadable):
    """Several datasets, drawn from by weight."""


class Dataset(Loadable):
    """One split: a sequence of samples, and the source of three loaders."""

    def __init__(self, store: Store, index: Index, split: str) -> None:
        self.split, self.splits = split, list(index.splits)
        self.shards, self.white_level = ShardReader.of(store, index, split), index.white_level
        self._sidecars: dict[int, Sidecar] = {}
        opened = OpenSplit(split, self.shards, index.schema, index.white_level, index.is_for_training(split))
        super().__init__(Mixture([opened]))

    def __repr__(self) -> str:
        return f"<shardkit.Dataset {self.shards.store} '{self.split}': {len(self):,} samples>"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_sidecars": {}}

    def _sidecar(self, shard: int) -> Sidecar:
        if (found := self._sidecars.get(shard)) is None:
            if sum(self.shards.shards[number].sidecar_size for number in list(self._sidecars)) > _CACHED_BYTES:
                self._sidecars = {}
            [found] = self.shards.sidecars([shard])
            self._sidecars[shard] = found
        return found

    def _samples(self, sidecar: Sidecar, entries: Array, records: list[bytes]) -> Iterator[Sample]:
        schema, files = self.shards.schema, self.shards.files(entries, records)
        label, images, paths, cells = schema.label, files["image"], sidecar.cells("path"), sidecar.cells("label")
        masks = files[schema.mask.file] if schema.mask else [b""] * len(entries)
        columns = {name: _values(field, sidecar, entries, files) for name, field in schema.columns.items()}
        facts = entries[["record", "height", "width", "channels", "format"]].tolist()
        for at, (record, height, width, channels, image_format) in enumerate(facts):
            text, path, row = cells[record], paths[record], int(sidecar["row"][record])
            image, name, mask = images[at], FORMAT_NAMES[image_format], masks[at] or None
            values = {column: own[at] for column, own in columns.items()}
            if image_format not in (JPEG, PNG):
                image = StoredImage.of(image, (image_format, height, width, channels), self.white_level)
            yield Sample(image, label.as_label(text), text, path, row, height, width, channels, name, mask, values)

    def __getitem__(self, index: int) -> Sample:
        position, count = operator.index(index), len(self.shards)
        if not -count <= position < count:
            raise IndexError(f"index {position} is out of range for {count:,} samples")
        position %= count
        shard = int(self.shards.starts.searchsorted(position, "right")) - 1
        sidecar, record = self._sidecar(shard), position - int(self.shards.starts[shard])
        entries = self.shards.entries(shard, sidecar, slice(record, record + 1))
        return next(self._samples(sidecar, entries, self.shards.read(entries)))

    def __iter__(self) -> Iterator[Sample]:
        """Yield every sample in stored order, reading in large ranges."""
        for shard, sidecar in enumerate(self.shards.sidecars()):
            for entries, records in self.shards.sweep(self.shards.entries(shard, sidecar)):
                yield from self._samples(sidecar, entries, records)


def open(
    location: Location,
    split: str | None = None,
    *,
    alphabet: Alphabet | str | None = None,
    fold_case: bool = False,
    normalize: Form | None = None,
    unknown: str = "error",
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open a split: by default train, else the only one. Only the index is read.

    The loaders number characters by `alphabet`, after bringing them into the Unicode form
    `normalize` and folding their case if asked. `unknown` says what they do
    about characters that it lacks: "error", "strip" them, or "skip" the sample.
    """
    one_of("unknown", unknown, ("error", "strip", "skip"))
    normalize = cast(Form, normalize.upper()) if isinstance(normalize, str) else normalize
    one_of("normalize", normalize, (None, *FORMS))
    if isinstance(alphabet, os.PathLike) or (isinstance(alphabet, str) and alphabet.endswith((".json", ".txt"))):
        raise UsageError(f"alphabet takes the characters themselves; for a saved one, pass Alphabet.load('{alphabet}')")
    store = connect(location, storage_options)
    index = load_index(store)
    if alphabet is not None and not isinstance(alphabet, Alphabet):
        alphabet = Alphabet(alphabet)
    options = TextOptions(alphabet, fold_case, normalize, unknown)
    index.schema = Schema([index.schema.label.opened(str(store), options), *index.schema.columns.values()])
    return Dataset(store, index, choose_split(store, index, split))


def mix(
    datasets: Sequence[Dataset], weights: Sequence[float] | None = None, *, samples_per_epoch: int | None = None
) -> Mix:
    """Draw from several datasets by weight; by default, in proportion to their sizes.

    An epoch has as many samples as all of them together, unless `samples_per_epoch` says
    otherwise. By each epoch's end, a dataset's samples have come equally often, give or take one.
    """
    if isinstance(datasets, Loadable) or not datasets or not all(isinstance(one, Dataset) for one in datasets):
        raise UsageError("mix takes a list of datasets from shardkit.open")
    return Mix(Mixture.weighted([one.mixture.splits[0] for one in datasets], weights, samples_per_epoch))
