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
    kind = loader.example()["image"].dtype if transform and "image" in planner.fields else np.uint8
    return [*(size or stored), planner.geometry.channels], kind


def _signature(loader: Loader) -> Any:
    planner = loader.planner
    is_text = planner.members[0].labelling.alphabet is not None
    kinds: dict[str, tuple[list[int | None], Any]] = {
        "text": ([], tf.string),
        "label": ([planner.options.max_label_length] if is_text else [], np.int32),
        "index": ([], np.int64),
    }
    if planner.decodes:
        kinds["image"] = _image_spec(loader)
        kinds["mask"] = kinds["image"][0][:2], np.uint8
    count = planner.options.batch_size if planner.order.is_even else None
    shapes = {name: kinds.get(name, ([], np.int32)) for name in planner.fields}
    specs = {name: tf.TensorSpec([count, *shape], kind) for name, (shape, kind) in shapes.items()}
    return arrange(planner.options.fields, specs)


def as_dataset(planner: Planner) -> Any:
    loader, ran_out = Loader(planner), False

    def one_pass() -> Iterator[Any]:
        nonlocal ran_out
        if not ran_out:
            yield from loader
        ran_out = not ran_out

    # `repeat` then `take` makes the length known, and unlike `assert_cardinality` lets a pass that starts in
    # mid-epoch end early. Only such a pass runs out; `repeat` at once asks for another, and stops when that is empty.
    passes = tf.data.Dataset.from_generator(one_pass, output_signature=_signature(loader)).repeat()
    options = tf.data.Options()
    # The loader has taken this rank's share already, and a prefetch at the end would blur its position.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    dataset = passes.take(len(loader)).with_options(options)
    dataset.loader = loader
    for name in "state_dict", "load_state_dict", "set_epoch":
        setattr(dataset, name, getattr(loader, name))
    return dataset
