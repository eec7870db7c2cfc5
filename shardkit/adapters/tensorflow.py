"""A loader as a `tf.data.Dataset`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shardkit.adapters.callers import arguments_of_callers
from shardkit.errors import MissingExtra, TransformError, UsageError
from shardkit.loading.loader import Convert, Loader, as_numpy
from shardkit.loading.options import LoaderOptions, Mixture, arrange
from shardkit.runtime.arrays import lengths, scattered
from shardkit.schema.field import Batch

tf = MissingExtra.load("tensorflow", "tf_dataset", "tensorflow")
_EXAMPLES = 32  # from which the shapes of a transform's added keys are learnt


def _added_spec(name: str, examples: list[Batch], count: int | None, batch_size: int) -> Any:
    """Say what a key that the transform adds is like, from some batches of one sample."""
    values: list[Any] = [batch[name][0] if name in batch else None for batch in examples]
    if all(isinstance(value, str) for value in values):
        return tf.TensorSpec([count], tf.string)
    if all(isinstance(value, np.ndarray | np.generic) for value in values) and len(set(map(np.ndim, values))) == 1:
        dtype = np.result_type(*[value for value in values if value.size] or values)
        sides = zip(*(value.shape for value in values), strict=True)
        shape = [side[0] if len(set(side)) == 1 else None for side in sides]
        if None not in shape or batch_size == 1:
            return tf.TensorSpec([count, *shape], dtype)
        if None not in shape[1:]:
            return tf.RaggedTensorSpec([count, *shape], dtype, ragged_rank=1)
    raise UsageError(
        f"the transform adds {name!r}, which no tensor can hold. tf.data needs it in every sample, as text, a number "
        "or an array that varies in its first side at most. To leave it out, name the others in fields=."
    )


def _to_spec(built_in: set[str], added: dict[str, Any], name: str, value: Any) -> Any:
    """TensorFlow would cast an added value to the type that it expects, whatever that loses."""
    if name in built_in:
        return as_numpy(name, value)
    if name not in added or (isinstance(value, list) and any(one is None for one in value)):
        raise TransformError(
            f"the transform adds {name!r} to some samples only, and tf.data needs it in all. "
            "To leave it out, name the others in fields=."
        )
    if (spec := added[name]).dtype == tf.string:
        return as_numpy(name, value)
    is_ragged, dtype = isinstance(spec, tf.RaggedTensorSpec), spec.dtype.as_numpy_dtype
    array = np.concatenate(list(value)) if is_ragged else as_numpy(name, value)
    has_shape = is_ragged or spec.shape.is_compatible_with(array.shape)
    if not has_shape or (array.size and not np.can_cast(array.dtype, dtype)):
        raise TransformError(
            f"the transform gave {name!r} as {spec.dtype.name} of shape {spec.shape[1:]} at first, and now gives "
            "another type or shape. tf.data needs one for all samples."
        )
    array = array.astype(dtype, copy=False)
    return tf.RaggedTensor.from_row_lengths(array, lengths(value), validate=False) if is_ragged else array


class TensorFlowLoader(Loader):
    def __init__(self, mixture: Mixture, options: LoaderOptions) -> None:
        super().__init__(mixture, options)
        self._count = options.batch_size if self._has_only_full_steps() else None
        specs = self.decoder.specs
        self._tensors = {name: tf.TensorSpec([self._count, *spec.shape], spec.dtype) for name, spec in specs.items()}
        self._added: dict[str, Any] = {}
        if options.transform:
            self._learn_from_transform()

    def _has_only_full_steps(self) -> bool:
        """A dataset function feeds several replicas a step. With a fixed batch size, a partial step would be lost."""
        replicas = 1
        for arguments in arguments_of_callers():
            for value in arguments.values():
                if type(value) is tf.distribute.InputContext:
                    replicas = value.num_replicas_in_sync // value.num_input_pipelines
        return self.sampler.rank_order().order.is_even and len(self) % replicas == 0

    def _learn_from_transform(self) -> None:
        numbers = scattered(0, len(self.view.entries), _EXAMPLES)
        examples = (self.build(self.view.request(0, one)) for one in numbers.reshape(-1, 1))
        first = next(examples)
        for name in first.keys() & {"image", *self.decoder.pictures}:
            self._tensors[name] = tf.TensorSpec(self._tensors[name].shape, first[name].dtype)
        if names := [name for name in first if name not in self._tensors]:
            added = [first, *({name: batch[name] for name in names if name in batch} for batch in examples)]
            self._added = {name: _added_spec(name, added, self._count, self.options.batch_size) for name in names}

    def check_batch_size(self) -> None:
        """The signature is fixed when the dataset is built, which may be before the ranks are known."""
        if self._count and not self.sampler.rank_order().order.is_even:
            raise UsageError(
                "this tf_dataset was built for one process, with batches of one size, and the last ones are smaller on "
                "several. Build it after the process group has started, or give drop_remainder=True."
            )

    def converter(self) -> Convert:
        return partial(_to_spec, set(self._tensors), self._added) if self.options.transform else as_numpy

    @property
    def signature(self) -> Any:
        return arrange(self.options.fields, self._tensors | self._added)


def tf_dataset(mixture: Mixture, options: LoaderOptions) -> Any:
    loader, ran_out = TensorFlowLoader(mixture, options), False

    def one_pass() -> Iterator[Any]:
        nonlocal ran_out
        if not ran_out:
            loader.check_batch_size()
            yield from loader
        ran_out = not ran_out

    # `repeat` then `take` makes the length known, and unlike `assert_cardinality` lets a pass that starts in
    # mid-epoch end early. Only such a pass runs out; `repeat` at once asks for another, and stops when that is empty.
    passes = tf.data.Dataset.from_generator(one_pass, output_signature=loader.signature).repeat()
    tf_options = tf.data.Options()
    # The loader has taken this rank's share already, and a prefetch at the end would blur its position.
    tf_options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    tf_options.experimental_optimization.inject_prefetch = False
    dataset = passes.take(len(loader)).with_options(tf_options)
    dataset.loader = loader
    for name in "state_dict", "load_state_dict", "set_epoch", "peek":
        setattr(dataset, name, getattr(loader, name))
    return dataset
