"""The map-style dataset, and what `torch_loader` has of its own."""

import contextlib
import copy
import multiprocessing
import pickle

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import shardkit
from helpers import LOWER, WORDS
from shardkit.errors import TransformError, UsageError


def stamp(sample, rng):
    return sample | {"draw": rng.integers(2**50), "tokens": list(range(len(sample["text"])))}


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[name] for name in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"size": (16, 40)},
        {"size": (16, None), "channels": 1, "pad_value": 9, "time_steps": 6},
        {"size": (16, None), "padded_width": 50, "max_label_length": 9},
        {"size": (16, None), "pad_value": (1, 2, 3), "fields": (("image", "path"), "label")},
        {"size": (16, None), "transform": stamp, "seed": 4},
        {"size": (16, 40), "transform": stamp, "fields": {"pixel_values": "image", "labels": "tokens"}},
    ],
)
def test_its_batches_are_the_loaders_however_they_are_fetched(data, options):
    data = shardkit.open(data.shards.store.url, alphabet=LOWER, fold_case=True, unknown="strip")
    samples = data.torch_dataset(**options)
    samples.set_epoch(2)
    expected = list(data.torch_loader(32, shuffle=False, drop_remainder=True, epoch=2, workers=0, **options))
    cut_apart = lambda fetched: samples.collate(list(fetched))  # noqa: E731
    for collate in samples.collate, cut_apart:
        assert_same(list(DataLoader(samples, 32, drop_last=True, collate_fn=collate)), expected)
    assert_same(samples.collate([samples[at] for at in range(32)]), expected[0])


def test_a_sample_has_its_own_size_and_length(data):
    samples = data.torch_dataset(channels=3)
    for sample, stored in zip(samples.__getitems__(range(30)), data, strict=False):
        assert np.array_equal(sample["image"].permute(1, 2, 0), stored.array(3))
        assert sample["label"].tolist() == data.alphabet.encode(stored.text)
    assert (len(samples), len(list(samples)), samples[-1]["index"]) == (300, 300, 299)
    assert len(list(DataLoader(samples, 1, collate_fn=samples.collate))) == 300
    with pytest.raises(UsageError, match="32 to 40 pixels high"):
        list(DataLoader(samples, 300, collate_fn=samples.collate))


def test_empty_labels_are_collated(dataset):
    data = shardkit.open(dataset(WORDS))
    samples = data.torch_dataset()
    assert samples.collate([samples[4], samples[4]])["label"].tolist() == [[0], [0]]


def test_a_change_to_a_fetched_sample_is_collated(data):
    samples = data.torch_dataset(size=(8, 8))
    fetched = samples.__getitems__([0, 1])
    fetched[1]["width"] = torch.tensor(77, dtype=torch.int32)
    assert samples.collate(fetched)["width"].tolist() == [8, 77]


def test_torchs_own_collate_takes_fixed_shapes_and_classes_are_int64(dataset):
    data = shardkit.open(dataset(["dog", "cat", "dog"], labels="class"))
    [batch] = DataLoader(Subset(data.torch_dataset(), [0, 1, 2]), 3)
    assert_same(batch, data.torch_loader(3, shuffle=False).peek())
    assert torch.nn.functional.cross_entropy(torch.zeros(3, 2), batch["label"]) == pytest.approx(np.log(2))
    assert data.batches(3).peek()["label"].dtype == np.int32


def draws(loader):
    return torch.cat([batch["draw"] for batch in loader]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_set_epoch_reaches_persistent_workers(data, context):
    options = {"size": (8, 8), "transform": lambda sample, rng: sample | {"draw": rng.integers(2**50)}}
    samples = copy.deepcopy(data.torch_dataset(**options))
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(samples, 50, collate_fn=samples.collate, **workers)
    assert len({*draws(loader), *draws(loader)}) == 600
    assert {type(value) for value in next(iter(loader)).values()} == {torch.Tensor, list}
    for epoch in 3, 0:
        samples.set_epoch(epoch)
        assert draws(loader) == draws(data.torch_loader(7, shuffle=False, epoch=epoch, workers=0, **options))


@pytest.mark.slow
def test_a_forked_rank_reaches_its_own_workers_and_no_others(data):
    samples, context = data.torch_dataset(size=(8, 8), transform=stamp), multiprocessing.get_context("fork")
    samples.set_epoch(0)
    loader = DataLoader(samples, 150, collate_fn=samples.collate, num_workers=1, persistent_workers=True)
    expected = [
        draws(data.torch_loader(150, shuffle=False, epoch=epoch, workers=0, size=(8, 8), transform=stamp))
        for epoch in range(2)
    ]

    def rank():
        assert draws(loader) == expected[0]
        samples.set_epoch(1)
        assert draws(loader) == expected[1]

    (child := context.Process(target=rank)).start()
    child.join()
    assert (child.exitcode, draws(loader)) == (0, expected[0])


@pytest.mark.slow
def test_accelerate_neither_freezes_nor_overrides_the_epoch(data):
    from accelerate.data_loader import prepare_data_loader

    samples = data.torch_dataset(size=(8, 8), transform=stamp)
    prepared = prepare_data_loader(
        DataLoader(samples, 10, collate_fn=samples.collate), num_processes=1, process_index=0
    )
    first = lambda loader: draws([next(iter(loader))])  # noqa: E731
    for epoch, setter in (5, samples), (6, prepared):
        setter.set_epoch(epoch)
        assert first(prepared) == first(
            data.torch_loader(10, shuffle=False, epoch=epoch, size=(8, 8), transform=stamp, workers=0)
        )
    assert len({draw for _ in range(3) for draw in first(prepared)}) == 30


def test_without_set_epoch_each_fetch_is_seeded_from_torch(data):
    samples, runs = pickle.loads(pickle.dumps(data.torch_dataset(size=(8, 8), transform=stamp))), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        runs.append([int(sample["draw"]) for sample in (samples[0], samples[0], *samples.__getitems__([0, 0]))])
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 8


@pytest.mark.slow
def test_forked_workers_resize_large_images_after_opencv_has_started_threads(data):
    cv2.resize(np.zeros((3000, 3000, 3), np.uint8), (2000, 2000))
    samples = Subset(data.torch_dataset(size=(1500, 1500), fields="image"), range(4))
    assert len(list(DataLoader(samples, 2, num_workers=2, timeout=60))) == 2


def test_a_failure_names_the_sample(data):
    with pytest.raises(TransformError, match=data[5].path):
        data.torch_dataset(transform=lambda sample, rng: 1 / 0)[5]


@pytest.mark.parametrize("name", ["rank", "world_size", "shuffle", "epoch", "start_step", "drop_remainder", "workers"])
def test_it_refuses_options_for_ranks_and_order(data, name):
    with pytest.raises(UsageError, match=f"takes no {name}.*torch_loader"):
        data.torch_dataset(**{name: 1})


def test_it_is_whole_on_every_rank_and_takes_a_plain_mix(data, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    both = shardkit.mix([data, data]).torch_dataset()
    assert (len(both), both[301]["source"], both[301]["index"]) == (600, 1, 1)
    with pytest.raises(UsageError, match="weights"):
        shardkit.mix([data, data], [1, 2]).torch_dataset()


def test_pin_memory_pins_every_tensor_for_the_current_gpu(data, monkeypatch):
    options = {"size": (8, 8), "transform": stamp, "workers": 0, "pin_memory": True}
    assert next(iter(data.torch_loader(4, **options)))["image"].is_pinned() == torch.cuda.is_available()
    # A stand-in for CUDA, which the test machines lack.
    devices, pinned = set(), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext(devices.add(index)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    batch = next(iter(data.torch_loader(4, **options)))
    assert devices == {3}
    assert {id(batch["image"]), id(batch["label"]), id(batch["draw"]), id(batch["tokens"][0])} <= set(map(id, pinned))
