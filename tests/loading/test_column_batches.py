"""Columns in batches, transforms and mixes, and the models that they train."""

import json

import numpy as np
import pytest

import shardkit
from helpers import lay, pixels, write
from shardkit.errors import TransformError, UsageError

ROWS = 64


def written(folder, columns, files=None, **options):
    """A dataset in order, where a column is a function of the row's number."""
    records = [{"file": f"{at}.png"} | {name: own(at) for name, own in columns.items()} for at in range(ROWS)]
    images = {f"{at}.png": pixels(at, 16, 32) for at in range(ROWS)}
    lay(folder, images | (files or {}) | {"m.jsonl": "\n".join(map(json.dumps, records))})
    write(folder / "m.jsonl", folder / "out", shuffle=False, path_column="file", **options)
    return shardkit.open(folder / "out")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    columns = {
        "text": "w{}".format,
        "writer": lambda at: f"{at:03}" if at else None,
        "score": lambda at: at / 3 if at != 1 else None,
        "page": lambda at: at if at != 2 else None,
        "ids": lambda at: list(range(at % 5)),
        "mask": "m{}.png".format,
        "large": "l{}.png".format,
    }
    files = {f"m{at}.png": pixels(at, 16, 32) // 80 for at in range(ROWS)}
    files |= {f"l{at}.png": pixels(at, 32, 48 + at % 3 * 8, 3) for at in range(ROWS)}
    return written(tmp_path_factory.mktemp("columns"), columns, files, keep_columns="all,mask:mask,large:image")


def test_missing_values(data):
    with pytest.raises(UsageError, match=r"'2\.png' has no value in the column 'page'.*skip_missing=True"):
        data.batches(4)
    writers, scores = data.batches(3, shuffle=False, fields=("writer", "score")).peek()
    assert writers.tolist() == ["", "001", "002"] and np.array_equal(scores, [0, np.nan, 2 / 3], equal_nan=True)
    loader = data.batches(3, shuffle=False, skip_missing=True)
    assert (loader.peek()["index"].tolist(), loader.left_out) == ([0, 3, 4], {"missing": 2})
    assert set(loader.peek()) == {
        *["image", "text", "label", "label_length", "width", "index"],
        *["score", "page", "ids", "ids_length", "mask", "large"],
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_padded_to_its_own_longest_list(data, workers):
    found = [batch.tolist() for batch in data.batches(1, size=(8, 8), shuffle=False, fields="ids", workers=workers)]
    assert found == [[list(range(at % 5)) or [0]] for at in range(ROWS)]


def test_a_further_image_keeps_its_own_size_and_channels(data, tf):
    fields = ("image", "large", "mask")
    image, large, mask = data.batches(2, shuffle=False, fields=fields, pad_value=9).peek()
    assert (image.shape, large.shape) == ((2, 16, 32, 1), (2, 32, 56, 3))
    assert (large[1] == pixels(1, 32, 56, 3)).all() and (large[0, :, 48:] == 9).all()
    assert (mask[1] == pixels(1, 16, 32) // 80).all()
    expected = [shardkit.preprocess(data[at].columns["large"], size=(8, 12), channels=1) for at in range(2)]
    options = {"size": (8, 12), "channels": 1, "fields": "large", "shuffle": False}
    assert np.array_equal(next(iter(data.tf_dataset(2, **options))), expected)
    assert np.array_equal(data.torch_loader(2, **options).peek().permute(0, 2, 3, 1), expected)
    samples = data.torch_dataset(fields=fields, pad_value=9)
    assert np.array_equal(samples.collate(samples.__getitems__([0, 1]))[1].permute(0, 2, 3, 1), large)


def test_a_transform_sees_and_changes_columns(data):
    def change(sample, rng):
        sample["ids"].append(7)
        page = np.int64(-1) if sample["page"] is None else sample["page"]
        return sample | {"page": page, "large": sample["large"][:8, :8], "seen": str(sample["writer"])}

    batch = data.batches(3, shuffle=False, transform=change).peek()
    assert batch["page"].tolist() == [0, 1, -1] and batch["seen"].tolist() == ["None", "001", "002"]
    assert batch["ids"].tolist() == [[7, 0, 0], [0, 7, 0], [0, 1, 7]] and batch["large"].shape == (3, 8, 8, 3)
    for transform, problem in [
        (lambda sample, rng: sample, "has no value in the column 'page'"),
        (lambda sample, rng: sample | {"page": 0.5}, "the column 'page' has '0.5'"),
        (lambda sample, rng: {"image": sample["image"]}, "with its image and mask and large"),
    ]:
        with pytest.raises(TransformError, match=problem):
            data.batches(3, shuffle=False, transform=transform).peek()


def test_a_state_knows_which_columns_left_samples_out(data):
    by_score, by_page = (data.batches(3, fields=name, skip_missing=True) for name in ("score", "page"))
    by_score.load_state_dict(by_score.state_dict())
    with pytest.raises(UsageError, match="skip_missing"):
        by_page.load_state_dict(by_score.state_dict())


def test_a_transform_may_change_a_number_in_place(data):
    def change(sample, rng):
        if sample["index"] == 2:
            sample["ids"][0] = 9
        return sample

    batch = data.batches(4, shuffle=False, fields="ids", transform=change).peek()
    assert batch.tolist() == [[0, 0, 0], [0, 0, 0], [9, 1, 0], [0, 1, 2]]


def test_a_transform_moves_the_points_that_are_the_label(tmp_path):
    data = written(tmp_path, {"label": lambda at: [at, 0.5]}, labels="floats")

    def mirror(sample, rng):
        return sample | {"label": np.array(sample["label"]) * [-1, 1]}

    assert data.batches(2, shuffle=False, transform=mirror, fields="label").peek().tolist() == [[0, 0.5], [-1, 0.5]]
    with pytest.raises(TransformError, match="2 numbers in every sample"):
        data.batches(2, transform=lambda sample, rng: sample | {"label": [1]}).peek()


def test_a_mix_has_the_columns_that_are_alike_with_the_same_ids(tmp_path, caplog):
    mask = {"m.png": pixels(0, 16, 32) // 80}
    first = {"tags": lambda at: ["b"], "extra": lambda at: "m.png", "kind": lambda at: "y", "box": lambda at: [1]}
    second = {"box": lambda at: [2, 3], "kind": lambda at: "x", "tags": lambda at: ["a", "b"]}
    options = {"labels": "multilabel", "label_column": "tags"}
    both = shardkit.mix(
        [
            written(tmp_path / "a", first, mask, keep_columns="extra:mask,kind:class,box", **options),
            written(tmp_path / "b", second, keep_columns="box,kind:class", **options),
        ]
    )
    assert "no column 'extra'" in caplog.text and both.columns == {"kind": "class", "box": "ints"}
    assert (both.classes, both.classes_of("kind")) == (["b", "a"], ["y", "x"])
    batch = both.batches(32).peek()
    rows = zip(*(batch[name].tolist() for name in ("source", "label", "kind", "box")), strict=True)
    assert set(map(repr, rows)) == {"(0, [1.0, 0.0], 0, [1, 0])", "(1, [1.0, 1.0], 1, [2, 3])"}


@pytest.fixture(scope="module", params=["text and mask", "pair", "regression", "multi-label"])
def task(request, data, tmp_path_factory):
    """A dataset, the field to predict, and the kind of loss."""
    folder = tmp_path_factory.mktemp("task")
    if request.param == "regression":
        return written(folder, {"target": lambda at: 50.89 + at}, labels="float"), "label", "squares"
    if request.param == "multi-label":
        return written(folder, {"a": lambda at: at % 2, "b": lambda at: 1}, labels="multilabel"), "label", "flags"
    return (data, "large", "squares") if request.param == "pair" else (data, "mask", "classes")


@pytest.mark.slow
def test_torch_trains_a_step(task):
    import torch
    from torch.nn import functional

    data, target, kind = task
    torch.manual_seed(0)
    text = ("label", "label_length") if kind == "classes" else ()
    image, wanted, *labels = next(iter(data.torch_loader(8, size=(16, 32), fields=("image", target, *text))))
    depth = {"mask": 4 + len(data.alphabet or ""), "large": 3}.get(target) or wanted[0].numel()
    model = torch.nn.Conv2d(1, depth + 1 * (kind == "classes"), 3, padding=1)

    def loss():
        scores = model(image / 255)
        if kind == "classes":
            steps = scores[:, 4:].mean(2).permute(2, 0, 1).log_softmax(2)
            return functional.cross_entropy(scores[:, :4], wanted.long()) + functional.ctc_loss(
                steps, labels[0], torch.full((8,), 32), labels[1]
            )
        scores = scores if target == "large" else scores.mean((2, 3)).squeeze(1)
        return (functional.mse_loss if kind == "squares" else functional.binary_cross_entropy_with_logits)(
            scores, wanted.float()
        )

    (before := loss()).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert loss() < before


@pytest.mark.slow
def test_keras_trains_a_step(task, tf):
    import keras

    data, target, kind = task
    keras.utils.set_random_seed(0)
    image = keras.Input((16, 32, 1))
    convolved = lambda depth: keras.layers.Conv2D(depth, 3, padding="same")(keras.layers.Rescaling(1 / 255)(image))  # noqa: E731
    if kind == "classes":
        outputs, fields = (convolved(4), keras.ops.mean(convolved(len(data.alphabet) + 1), 1)), ("mask", "label")
        losses = keras.losses.SparseCategoricalCrossentropy(from_logits=True), keras.losses.CTC()
    else:
        outputs = convolved(3) if target == "large" else keras.ops.mean(convolved(len(data.classes or "1")), (1, 2))
        fields, losses = target, "mse" if kind == "squares" else keras.losses.BinaryCrossentropy(from_logits=True)
    model = keras.Model(image, outputs)
    model.compile(keras.optimizers.SGD(0.001), losses, jit_compile=False)
    batches = data.tf_dataset(ROWS, size=(16, 32), fields=("image", fields), workers=0)
    before, after = model.fit(batches, epochs=2, verbose=0, shuffle=False).history["loss"]
    assert after < before
