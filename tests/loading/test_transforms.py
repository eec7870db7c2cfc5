"""The keys that a transform adds, and the random numbers that it draws."""

import random
import sys
from itertools import islice
from random import randrange

import cv2
import numpy as np
import pytest
from numpy.random import randint

from helpers import lay
from shardkit.errors import TransformError, UsageError

LIGHT = {"size": (8, 8), "channels": 1, "shuffle": False}


def adding(sample, rng):
    sample["tokens"] = [ord(character) for character in sample["text"][1:]]
    sample["view"] = sample["image"][:4, :5]
    sample["weight"], sample["note"] = 1 / (1 + sample["index"]), sample["text"].upper()
    return sample


@pytest.mark.parametrize("method", ["batches", "torch_loader", "tf_dataset"])
def test_added_keys_reach_the_batch(data, tf, method):
    for batch in getattr(data, method)(100, transform=adding, workers=1, **LIGHT):
        samples = [data[int(index)] for index in batch["index"]]
        assert [np.asarray(one).tolist() for one in batch["tokens"]] == [list(map(ord, s.text[1:])) for s in samples]
        assert {np.asarray(one).dtype for one in batch["tokens"]} == {np.dtype(np.int64)}
        assert np.array_equal(batch["view"], [sample.array(1)[:4, :5] for sample in samples])
        assert np.array_equal(batch["weight"], 1 / (1 + np.asarray(batch["index"])))
        notes = [one.decode() for one in batch["note"].numpy()] if method == "tf_dataset" else list(batch["note"])
        assert notes == [sample.text.upper() for sample in samples]


def test_fields_may_name_added_keys_and_the_path(data, tf):
    fields = {"x": "image", "rest": ("weight", "path")}
    batch = data.batches(2, transform=adding, fields=fields, **LIGHT).peek()
    assert (list(batch), batch["rest"][0].tolist()) == (["x", "rest"], [1, 0.5])
    assert batch["rest"][1].tolist() == [data[0].path, data[1].path]
    assert data.tf_dataset(2, transform=adding, fields="view", **LIGHT).element_spec.shape == (2, 4, 5, 1)
    assert data.tf_dataset(1, transform=adding, fields="tokens", **LIGHT).element_spec == tf.TensorSpec(
        [1, None], "int64"
    )
    with pytest.raises(UsageError, match=r"no field 'wieght'.*weight"):
        data.batches(2, transform=adding, fields="wieght", **LIGHT).peek()


def test_paths_fit_their_samples_under_a_filter(data):
    from_transform = lambda sample, rng: sample | {"seen": sample["path"]}  # noqa: E731
    options = {"size": (8, 8), "max_label_length": 4, "workers": 0, "transform": from_transform}
    for indices, paths, seen in data.torch_loader(16, fields=("index", "path", "seen"), **options):
        assert paths == seen == [data[index].path for index in indices]


def test_values_that_are_no_tensors_come_as_they_are(data, tf):
    odd = lambda sample, rng: sample | ({"replay": {"angle": 3}} if sample["index"] % 2 == 0 else {})  # noqa: E731
    assert data.torch_loader(3, transform=odd, **LIGHT).peek()["replay"] == [{"angle": 3}, None, {"angle": 3}]
    with pytest.raises(UsageError, match=r"'replay'.*fields="):
        data.tf_dataset(3, transform=lambda sample, rng: sample | {"replay": {}}, **LIGHT)


def test_tensorflow_never_casts_or_drops_an_added_value(data, tf):
    for late in {"weight": 0.5}, {"weight": 1, "other": 2}:
        change = lambda sample, rng, late=late: sample | (late if sample["epoch"] else {"weight": 1})  # noqa: E731
        dataset = data.tf_dataset(300, transform=change, workers=0, **LIGHT)
        list(dataset)
        with pytest.raises(tf.errors.OpError, match=list(late)[-1]):
            list(dataset)


@pytest.mark.parametrize("name", ["label", "label_length", "width"])
def test_a_key_that_the_loader_makes_is_refused(data, name):
    for fields in None, "image":
        with pytest.raises(TransformError, match=f"'{name}' is made from"):
            data.batches(2, transform=lambda sample, rng: sample | {name: 1}, fields=fields, **LIGHT).peek()


def test_a_transform_may_reuse_its_arrays(data):
    image, number = np.empty((8, 8), np.uint8), np.empty((), np.int64)

    def reuse(sample, rng):
        image[:] = number[...] = sample["index"]
        return {"image": image, "number": number}

    batch = data.batches(5, transform=reuse, **LIGHT).peek()
    assert batch["image"][:, 0, 0, 0].tolist() == batch["number"].tolist() == [0, 1, 2, 3, 4]


def drawing():
    """Return a transform that draws in each usual way, with a seed wherever one can be given."""
    import albumentations
    import in_a_module
    import torch

    own, legacy, python = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    of_torch = {"generator": torch.Generator()}
    light = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)], seed=0)

    def transform(sample, rng):
        draws = [
            own.integers(2**50),
            legacy.randint(2**50),
            python.randrange(2**50),
            randrange(2**50),
            randint(2**50),
            int(torch.randint(2**50, (), **of_torch)),
            int(torch.randint(2**50, ())),
            light(image=np.float32([[0.3, 0.6]]))["image"].view(np.int64).item(),
            cv2.randu(np.empty((1, 6), np.uint8), 0, 255).ravel() @ 256 ** np.arange(6),
            in_a_module.draw(),
        ]
        return sample | {"draws": np.int64(draws)}

    return transform


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A user's module with a seeded generator, which each worker imports anew."""
    text = "import numpy\nRNG = numpy.random.default_rng(1)\ndef draw():\n    return RNG.integers(2**50)\n"
    monkeypatch.syspath_prepend(lay(tmp_path, {"in_a_module.py": text}))
    yield
    sys.modules.pop("in_a_module", None)


def assert_all_differ(passes):
    draws = np.concatenate([np.asarray(batch["draws"]) for one in passes for batch in one])
    assert [len(set(column)) for column in draws.T] == [len(draws)] * draws.shape[1]


@pytest.mark.slow
def test_every_worker_and_pass_draws_its_own_numbers(data, module):
    transform = drawing()
    loader = data.batches(20, transform=transform, workers=2, **LIGHT)
    passes = [list(loader), list(islice(loader, 10)), list(islice(loader, 10))]
    assert_all_differ(passes)
    resumed = data.batches(20, transform=transform, workers=1, start_step=9, **LIGHT)
    np.testing.assert_equal(list(resumed), passes[0][9:])


def test_a_generator_that_the_first_call_brings_is_seeded_from_then_on(data, module):
    def late(sample, rng):
        import in_a_module

        return sample | {"draw": in_a_module.draw()}

    draws = np.concatenate(list(data.batches(20, transform=late, workers=2, fields="draw", **LIGHT)))
    assert len(set(draws)) >= 299


def test_without_workers_the_callers_generators_are_not_seeded(data, module):
    loader = data.batches(20, transform=drawing(), workers=0, **LIGHT)
    assert_all_differ([list(islice(loader, 10)) for _ in range(3)])
    state = random.getstate()
    data.batches(20, transform=adding, **LIGHT).peek()
    assert random.getstate() == state


@pytest.mark.slow
def test_a_dataloaders_workers_draw_their_own_numbers(data, module):
    from torch.utils.data import DataLoader

    samples = data.torch_dataset(size=(8, 8), transform=drawing())
    loader = DataLoader(samples, 20, num_workers=2, collate_fn=samples.collate)
    assert_all_differ([list(loader), list(loader)])
