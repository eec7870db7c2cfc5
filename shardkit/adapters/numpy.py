"""A loader of NumPy arrays, which Keras's `fit`, `evaluate` and `predict` also take, on any back end."""

import sys
from collections.abc import Iterator
from itertools import count
from typing import Any

from shardkit.errors import UsageError
from shardkit.loading.loader import Loader


def _keras_shards() -> int:
    """Under `keras.distribution`, Keras takes only every so many batches, though ours are this rank's already."""
    keras = sys.modules.get("keras")
    distribution = keras.distribution.distribution() if keras else None
    shards: int = getattr(distribution, "num_data_shards", 1)
    return shards if getattr(distribution, "auto_shard_dataset", False) else 1


class NumpyLoader(Loader):
    """Beside the loader's own, it has the methods of a `keras.utils.PyDataset`."""

    # Keras is to start no workers of its own.
    workers, use_multiprocessing = 1, False
    _batches_for_keras: Iterator[Any] = iter(())
    _epoch_is_starting = False

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Keras goes by `isinstance`, which also asks this. A real subclass would need Keras to be imported first."""
        return getattr(sys.modules.get("keras.utils"), "PyDataset", type(self))

    def on_epoch_begin(self) -> None:
        self._epoch_is_starting = True

    def on_epoch_end(self) -> None:
        self._epoch_is_starting = False

    @property
    def num_batches(self) -> int:
        """Keras asks as it sets up a call, and as it starts a pass, which may span several of its epochs."""
        if self._epoch_is_starting:
            self._batches_for_keras = iter(self)
            return self.sampler.next_pass().steps * _keras_shards()
        self._batches_for_keras = map(self.peek, count())  # from which it learns the shapes
        return len(self) * _keras_shards()

    def __getitem__(self, number: int) -> Any:
        """Keras gets the next batch whatever number it asks for, since the order is the loader's."""
        self._epoch_is_starting = False
        if (batch := next(self._batches_for_keras, None)) is None:
            raise UsageError("a loader is iterated, not indexed. For a DataLoader, use data.torch_dataset(...).")
        if self.options.fields is None:
            raise UsageError('for Keras, give the loader fields, as in fields=("image", "label")')
        return batch
