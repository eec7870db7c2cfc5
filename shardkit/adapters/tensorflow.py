"""A loader as a `tf.data.Dataset`."""

from collections.abc import Iterator
from typing import Any

from shardkit.errors import MissingExtra
from shardkit.loading.loader import Loader
from shardkit.loading.options import LoaderOptions, Mixture, arrange

tf = MissingExtra.load("tensorflow", "tf_dataset", "tensorflow")


def _signature(loader: Loader) -> Any:
    specs, options = dict(loader.decoder.specs), loader.options
    if options.transform and "image" in specs:
        specs["image"] = specs["image"]._replace(dtype=loader.example()["image"].dtype)
    count = options.batch_size if loader.sampler.order.is_even else None
    tensors = {name: tf.TensorSpec([count, *shape], dtype) for name, (dtype, shape) in specs.items()}
    return arrange(options.fields, tensors)


def tf_dataset(mixture: Mixture, options: LoaderOptions) -> Any:
    loader, ran_out = Loader(mixture, options), False

    def one_pass() -> Iterator[Any]:
        nonlocal ran_out
        if not ran_out:
            yield from loader
        ran_out = not ran_out

    # `repeat` then `take` makes the length known, and unlike `assert_cardinality` lets a pass that starts in
    # mid-epoch end early. Only such a pass runs out; `repeat` at once asks for another, and stops when that is empty.
    passes = tf.data.Dataset.from_generator(one_pass, output_signature=_signature(loader)).repeat()
    tf_options = tf.data.Options()
    # The loader has taken this rank's share already, and a prefetch at the end would blur its position.
    tf_options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    tf_options.experimental_optimization.inject_prefetch = False
    dataset = passes.take(len(loader)).with_options(tf_options)
    dataset.loader = loader
    for name in "state_dict", "load_state_dict", "set_epoch":
        setattr(dataset, name, getattr(loader, name))
    return dataset
