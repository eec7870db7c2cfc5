"""A loader of NumPy arrays, which Keras's `fit`, `evaluate` and `predict` also take, on any back end."""

import sys
from collections.abc import Iterator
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
    _pass: Iterator[Any] | None = None
    _is_in_epoch = _has_given_a_batch = False

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Keras goes by `isinstance`, which also asks this. A real subclass would need Keras to be imported first."""
        return getattr(sys.modules.get("keras.utils"), "PyDataset", type(self))

    def on_epoch_begin(self) -> None:
        self._is_in_epoch, self._has_given_a_batch = True, False

    def on_epoch_end(self) -> None:
        self._is_in_epoch = False

    @property
    def num_batches(self) -> int:
        """Keras asks at the start of an epoch only if it starts a pass. With `steps_per_epoch`, one spans several."""
        if not self._is_in_epoch or self._has_given_a_batch:
            return len(self) * _keras_shards()
        self._pass = iter(self)
        return self.sampler.next_pass().steps * _keras_shards()

    def __getitem__(self, number: int) -> Any:
        """Within an epoch, Keras gets the next batch whatever number it asks for, since the order is the loader's."""
        if self.options.fields is None:
            raise UsageError('a loader is iterated, not indexed. For Keras, give it fields, as in ("image", "label").')
        if self._pass is None:
            return self.peek(number)  # for the shapes
        self._has_given_a_batch = True
        return next(self._pass)
