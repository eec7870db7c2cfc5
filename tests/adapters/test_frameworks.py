"""tf.data, Keras and torch."""

import os
import subprocess
import sys

import numpy as np
import pytest

import shardkit
from helpers import indices
from shardkit.errors import UsageError


def tf_indices(dataset):
    return indices(dataset.as_numpy_iterator())


@pytest.mark.parametrize(("size", "channels"), [((16, 40), 1), ((32, None), 3), ((32, None), 1), ((16, 40), 3)])
def test_three_loaders_one_result(tf, data, size, channels):
    options = {"size": size, "channels": channels, "seed": 3}
    loaders = data.batches(64, **options), data.torch_loader(64, **options), data.tf_dataset(64, **options)
    for _ in range(2):
        for plain, torched, flowed in zip(*loaders, strict=True):
            assert torched["image"].is_contiguous()
            torched["image"] = torched["image"].permute(0, 2, 3, 1)
            assert (
                plain.pop("text").tolist()
                == torched.pop("text")
                == [text.decode() for text in flowed.pop("text").numpy()]
            )
            for other in torched, flowed:
                np.testing.assert_equal({name: value.numpy() for name, value in other.items()}, plain)


def test_shapes_and_cardinality_are_known(tf, data):
    dataset = data.tf_dataset(64, size=(32, 100), channels=1, drop_remainder=True, max_label_length=12)
    assert dataset.element_spec["image"] == tf.TensorSpec([64, 32, 100, 1], tf.uint8)
    assert dataset.element_spec["label"] == tf.TensorSpec([64, 12], tf.int32)
    assert len(dataset.map(lambda batch: batch["image"]).prefetch(1)) == 4
    floats = lambda sample, rng: {"image": sample["image"].astype("float32")}  # noqa: E731
    assert data.tf_dataset(64, size=(32, None), transform=floats, fields="image").element_spec == tf.TensorSpec(
        [None, 32, None, 3]
    )


def test_tf_passes_peeks_and_positions(tf, data):
    epochs = [indices(data.batches(10, size=(8, 8), epoch=epoch)) for epoch in range(3)]
    dataset = data.tf_dataset(10, size=(8, 8))
    assert tf_indices(dataset.take(3)) == epochs[0][:3]
    assert tf_indices(dataset.repeat(2)) == epochs[0] + epochs[1]
    tf_indices(dataset.take(12))
    again = data.tf_dataset(10, size=(8, 8))
    again.load_state_dict(dataset.state_dict())
    assert tf_indices(again) == epochs[2][12:]
    assert tf_indices(data.tf_dataset(10, size=(8, 8), start_step=25).repeat(2)) == epochs[0][25:] + epochs[1]


def recorder(tf, seen):
    """A model that notes the samples of each training step."""
    import keras

    class Recorder(keras.Model):
        def train_step(self, batch):
            tf.numpy_function(lambda found: seen.append(found.tolist()), [batch[1]], [])
            return super().train_step(batch)

    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 1))
    model = Recorder(image, keras.layers.Dense(1)(keras.layers.Flatten()(image)))
    model.compile("adam", "mse", jit_compile=False)
    return model


pytestmark = pytest.mark.slow
FIT = {"size": (8, 8), "channels": 1, "fields": ("image", "index")}


def undisturbed(data, epochs):
    loader = data.batches(20, **FIT)
    return [index.tolist() for _ in range(epochs) for _, index in loader]


@pytest.mark.parametrize("start_step", [0, 11, 14])
def test_fit_with_validation_over_epochs(tf, data, start_step):
    seen = []
    train, val = data.tf_dataset(20, start_step=start_step, **FIT), data.tf_dataset(64, shuffle=False, **FIT)
    history = recorder(tf, seen).fit(train, validation_data=val, epochs=3, verbose=0, shuffle=False)
    assert seen == undisturbed(data, 3)[start_step:]
    assert len(history.history["val_loss"]) == 3


def test_tf_distribute_shards_nothing_twice(tf, data):
    strategy, seen = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), []
    with strategy.scope():
        recorder(tf, seen).fit(data.tf_dataset(20, **FIT), epochs=2, verbose=0, shuffle=False)
    assert [sorted(seen[step] + seen[step + 1]) for step in range(0, len(seen), 2)] == [
        sorted(one) for one in undisturbed(data, 2)
    ]


def test_an_input_pipeline_for_each_tf_worker(tf, data):
    options = {"size": (8, 8), "fields": "index"}
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    half = strategy.distribute_datasets_from_function(
        lambda context: data.tf_dataset(25, rank=1, world_size=2, **options)
    )
    seen = [one.numpy().tolist() for step in half for one in strategy.experimental_local_results(step)]
    assert seen == [index.tolist() for index in data.batches(25, rank=1, world_size=2, **options)]


def test_a_killed_fit_resumes_with_the_next_batch(tf, data, tmp_path):
    text = """
import os, sys, keras, shardkit, tensorflow as tf
sys.path[:0] = sys.argv[3:]
from test_frameworks import FIT, recorder
seen, train = [], shardkit.open(sys.argv[1]).tf_dataset(20, **FIT)
kill = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: len(seen) == 25 and os.kill(os.getpid(), 9))
callbacks = [shardkit.KerasCheckpoint(train, sys.argv[2], every=4), kill]
recorder(tf, seen).fit(train.prefetch(3), epochs=3, verbose=0, callbacks=callbacks)
"""
    command = [sys.executable, "-c", text, data.shards.store.url, tmp_path, *sys.path]
    assert subprocess.run(command, capture_output=True).returncode == -9
    seen, train = [], data.tf_dataset(20, **FIT)
    resumed, straight = recorder(tf, seen), recorder(tf, [])
    callbacks = [shardkit.KerasCheckpoint(train, tmp_path, every=4)]
    resumed.fit(train.map(lambda *batch: batch).prefetch(3), epochs=3, verbose=0, shuffle=False, callbacks=callbacks)
    assert seen == undisturbed(data, 3)[15 + 8 :]
    straight.fit(data.tf_dataset(20, **FIT), epochs=3, verbose=0, shuffle=False)
    np.testing.assert_allclose(resumed.get_weights()[0], straight.get_weights()[0], atol=1e-6)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(UsageError, match="steps_per_epoch"):
        resumed.fit(train, steps_per_epoch=2, verbose=0, shuffle=False, callbacks=callbacks)


def test_two_torch_ranks_finish_an_uneven_epoch(data, tmp_path):
    (tmp_path / "rank.py").write_text("""
import os, sys, shardkit, torch
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(os.environ["RANK"]), world_size=2)
data, counts = shardkit.open(sys.argv[1]), torch.zeros(300)
data.torch_loader(4, size=(8, 8))
for batch in data.torch_loader(37, size=(8, 8), workers=1):
    step = torch.zeros(300).index_fill(0, batch["index"], 1)
    torch.distributed.all_reduce(step)
    counts += step
print(counts.eq(1).all().item())
torch.distributed.destroy_process_group()
""")
    command = [sys.executable, tmp_path / "rank.py", data.shards.store.url, tmp_path / "meeting"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}  # as torchrun sets it
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for process in [subprocess.Popen(command, env=environment | {"RANK": rank}, **pipes) for rank in "01"]:
        result, log = process.communicate()
        assert result.endswith("True\n")
        assert log.count("pass rank=0, world_size=1") == 1


@pytest.mark.parametrize("batch_size", [10, 20, 28])
def test_a_checkpoint_is_exact_with_a_dataset_function(tf, data, tmp_path, batch_size):
    import keras

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def fit(seen, *more):
        made = []

        def build(context):
            made.append(data.tf_dataset(batch_size, rank=0, world_size=context.num_input_pipelines, **FIT))
            return made[0].prefetch(2)

        distributed = strategy.distribute_datasets_from_function(build)
        with strategy.scope():
            model = recorder(tf, seen)
        callbacks = [shardkit.KerasCheckpoint(made[0], tmp_path, every=2), *more]
        model.fit(distributed, epochs=2, verbose=0, shuffle=False, callbacks=callbacks)
        return model

    seen = []
    with pytest.raises(ZeroDivisionError):
        fit(seen, keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (batch - 3)))
    assert len(seen) == 8
    assert np.isfinite(fit(seen).get_weights()[0]).all()
    assert sorted(index for step in seen for index in step) == sorted([*range(300)] * 2)


def test_short_tf_passes_move_on(tf, data):
    dataset = data.tf_dataset(10, size=(8, 8))
    assert len({repr(tf_indices(dataset.take(5))) for _ in range(6)}) == 5


def test_a_custom_loop_has_an_exact_position_behind_a_prefetch(tf, data):
    options = {"size": (8, 8), "fields": ("index", "position")}
    dataset, again = data.tf_dataset(10, **options), data.tf_dataset(10, **options)
    batches = list(dataset.repeat(2).prefetch(9))
    again.load_state_dict(dataset.state_dict(after=batches[33][1]))
    assert [index.numpy().tolist() for index, _ in again] == [index.numpy().tolist() for index, _ in batches[34:]]


def test_a_dataset_that_was_built_before_the_ranks_were_known(tf, data, monkeypatch):
    fitting, uneven = (data.tf_dataset(batch_size, size=(8, 8)) for batch_size in (10, 100))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert tf_indices(fitting) == indices(data.batches(10, size=(8, 8), rank=1, world_size=2))
    with pytest.raises(tf.errors.OpError, match="after the process group"):
        tf_indices(uneven)
