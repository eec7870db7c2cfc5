"""A loader as a `tf.data.Dataset`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from shardkit.reading.loader import Loader
from shardkit.reading.options import arrange
from shardkit.reading.planner import Planner


def _image_spec(loader: Loader) -> tuple[list[int | None], Any]:
    planner = loader.planner
    size, transform = planner.options.size, planner.options.transform
    stored = [
        min(seen) if len(seen) == 1 and not transform else None
        for seen in (planner.table.ranges[side] for side in ("height", "width"))
    ]
    return [*(size or stored), planner.geometry.channels], loader.example()["image"].dtype if transform else np.uint8


def _signature(loader: Loader) -> Any:
    planner = loader.planner
    is_text = planner.members[0].labelling.alphabet is not None
    kinds: dict[str, tuple[list[int | None], Any]] = {
        "text": ([], tf.string),
        "label": ([planner.options.max_label_length] if is_text else [], np.int32),
        "index": ([], np.int64),
    }
    if "image" in planner.fields:
        kinds["image"] = _image_spec(loader)
    count = planner.options.batch_size if planner.order.is_even else None
    shapes = {name: kinds.get(name, ([], np.int32)) for name in planner.fields}
    specs = {name: tf.TensorSpec([count, *shape], kind) for name, (shape, kind) in shapes.items()}
    return arrange(planner.options.fields, specs)


def _with_cardinality(dataset: Any, loader: Loader, was_short: list[bool]) -> Any:
    """Declare an epoch's length, yet let a pass that was restored in mid-epoch end early.

    TensorFlow lets nothing end a dataset of known length early but an out-of-range error, which
    Python loops and Keras take as the end.
    """

    def end() -> bool:
        if was_short[0]:
            raise StopIteration
        return False

    empty = dataset.take(0)
    ending = tf.data.Dataset.from_tensors(0).filter(lambda _: tf.reshape(tf.numpy_function(end, [], tf.bool), []))
    return dataset.concatenate(ending.flat_map(lambda _: empty)).apply(
        tf.data.experimental.assert_cardinality(len(loader))
    )


def as_dataset(planner: Planner) -> Any:
    loader, was_short = Loader(planner), [False]

    def one_pass() -> Iterator[Any]:
        steps = 0
        for batch in loader:
            steps += 1
            yield batch
        was_short[0] = steps < len(loader)

    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=_signature(loader))
    starts_whole = loader.state_dict()["step"] == 0
    options = tf.data.Options()
    # The loader has taken this rank's share, and has batches ready; a prefetch here would only blur its position.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    dataset = (_with_cardinality(dataset, loader, was_short) if starts_whole else dataset).with_options(options)
    if not starts_whole:
        # Keras asks this. Without an answer it would take the short first pass as the length of every epoch.
        dataset.cardinality = lambda: tf.constant(len(loader), tf.int64)
    dataset.loader = loader
    dataset.state_dict, dataset.load_state_dict, dataset.set_epoch = (
        loader.state_dict,
        loader.load_state_dict,
        loader.set_epoch,
    )
    return dataset
