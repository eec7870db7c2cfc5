"""What test_keras_back_ends.py runs on each back end: keras_program.py DATASET FOLDER. It prints JSON."""

import json
import os
import sys

import shardkit

if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # so that importing it fails
data, folder = shardkit.open(sys.argv[1]), sys.argv[2]
OPTIONS = {"size": (8, 8), "channels": 1, "fields": ("index", "width")}
made_before_keras = data.batches(20, **OPTIONS)

import keras  # noqa: E402
import numpy as np  # noqa: E402


class Journal(keras.layers.Layer):
    """Notes in its weights when each sample came last, and how often."""

    def build(self, shape):
        self.clock, self.last, self.times = (
            self.add_weight(size, "zeros", trainable=False) for size in ((), (300,), (300,))
        )

    def call(self, index, training=False):
        if training:
            came = keras.ops.sum(keras.ops.one_hot(index, 300), axis=0)
            self.clock.assign_add(1.0)
            self.times.assign_add(came)
            self.last.assign(keras.ops.where(came > 0, self.clock.value, self.last.value))
        return keras.ops.cast(index, "float32")[:, None] / 300


class Killed(Exception):
    pass


class Kill(keras.callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise Killed


def fit(batches, epochs=3, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((), dtype="int32"), journal := Journal(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    history = model.fit(batches, epochs=epochs, verbose=0, **options).history
    seen = {name: getattr(journal, name).numpy().tolist() for name in ("last", "times")}
    return model, seen | {"weight": model.get_weights()[-2].item(), "validations": len(history.get("val_loss", []))}


def resumed(name, killed_after, every):
    def run(*more):
        batches = data.batches(20, **OPTIONS)
        return fit(batches, callbacks=[shardkit.KerasCheckpoint(batches, f"{folder}/{name}", every), *more])[1]

    try:
        run(Kill(killed_after))
    except Killed:
        return run()


model, unbroken = fit(made_before_keras, validation_data=data.batches(64, shuffle=False, **OPTIONS))
results = {
    "unbroken": unbroken,
    "resumed": [resumed("a", 25, every=4), resumed("b", 29, every=1)],
    "in thirds": fit(data.batches(20, **OPTIONS), epochs=9, steps_per_epoch=5)[1],
    "from a step": fit(data.batches(20, start_step=11, **OPTIONS))[1],
    "in order": bool(
        np.allclose(
            model.predict(data.batches(64, shuffle=False, fields="index"), verbose=0),
            model.predict(np.arange(300), verbose=0),
        )
    ),
}
again = data.batches(64, shuffle=False, **OPTIONS)
results["evaluations"] = [model.evaluate(again, steps=steps, verbose=0) for steps in (None, 2, None)]
results["second fit"] = fit(made_before_keras, epochs=1)[1]
if keras.backend.backend() == "jax":

    class OneOfTwo(keras.distribution.DataParallel):
        num_data_shards, data_shard_id = 2, 1

    keras.distribution.set_distribution(OneOfTwo())
    results["rank 1 of 2"] = fit(data.batches(10, rank=1, world_size=2, **OPTIONS), epochs=1)[1]
print(json.dumps(results))
