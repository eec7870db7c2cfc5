"""Short passes, and which splits are shuffled, and how."""

import os
import signal
from itertools import islice

import fsspec
import numpy as np
import pytest

import shardkit
from helpers import indices, tree, write
from shardkit.errors import UsageError

LIGHT = {"size": (8, 8), "workers": 0}


@pytest.fixture(scope="module")
def epochs(data):
    return [indices(data.batches(10, epoch=epoch, **LIGHT)) for epoch in range(20)]


@pytest.mark.parametrize("steps", [1, 5, 8])
def test_short_passes_repeat_once_at_most(data, epochs, steps):
    loader = data.batches(10, **LIGHT)
    assert [indices(islice(loader, steps)) for _ in range(20)] == [epoch[:steps] for epoch in [epochs[0], *epochs[:19]]]


def test_the_longer_loader_of_a_zip_moves_on(data, epochs):
    loader = data.batches(10, **LIGHT)
    passes = [[batch["index"].tolist() for batch, _ in zip(loader, range(3), strict=False)] for _ in range(3)]
    assert passes[2] == epochs[1][:3]


@pytest.mark.parametrize("look_at", [None, 2, 20])
def test_a_look_in_each_epoch_changes_nothing(data, epochs, look_at):
    loader = data.batches(10, **LIGHT)
    for epoch in epochs[:4]:
        if look_at is None:
            next(iter(loader))
        for step, batch in enumerate(loader):
            assert batch["index"].tolist() == epoch[step]
            if step == look_at:
                next(iter(loader))


def test_set_epoch_and_load_state_dict_start_afresh(data, epochs):
    loader = data.batches(10, epoch=3, start_step=4, **LIGHT)
    state = loader.state_dict()
    for restart in lambda: loader.set_epoch(3), lambda: loader.load_state_dict(state):
        next(iter(loader))
        restart()
        next(iter(loader))
        assert loader.state_dict() == state | {"step": 5}
        loader.set_epoch(3)
    assert indices(loader) == epochs[3][4:]


def test_peek_moves_nothing(data, epochs):
    loader = data.batches(10, start_step=29, **LIGHT)
    state, peeked = loader.state_dict(), [loader.peek() for _ in range(3)]
    assert loader.state_dict() == state
    np.testing.assert_equal([peeked[-1]], list(loader))
    assert indices([loader.peek()]) == epochs[1][:1]


def test_unshuffled_passes_keep_their_order(data):
    loader = data.batches(10, shuffle=False, **LIGHT)
    assert [indices(islice(loader, 1)) for _ in range(4)] == [[list(range(10))]] * 4


def test_the_position_field_gives_the_state_after_its_batch(data):
    loader = data.batches(7, fields=("index", "position"), epoch=1, **LIGHT)
    pairs = [(position, loader.state_dict()) for _ in range(2) for _, position in loader]
    assert [loader.state_dict(after=position) for position, _ in pairs] == [state for _, state in pairs]
    with pytest.raises(UsageError, match="position"):
        loader.state_dict(after=7)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pass_that_goes_on_in_a_fork_is_an_error_and_a_new_one_works(data, epochs):
    loader = data.batches(10, size=(8, 8), workers=1)
    next(batches := iter(loader))
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            list(batches)
        except UsageError as error:
            os._exit(7 if "forked" in str(error) and indices(loader) == epochs[0] else 2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert indices(batches) == epochs[0][1:]


def is_shuffled(out, split):
    return shardkit.open(out, split).batches(1).state_dict()["shuffle"] != "none"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        *(
            ([name], True)
            for name in ("train", "trainval", "train_extra", "Training", "synth-train", "synthTrain", "train2017")
        ),
        *(([name], False) for name in ("val", "Validation", "test_a", "testB", "val2017", "minival", "iiit5kTest")),
        *(([name], None) for name in ("synth", "devanagari", "valley", "contest", "constraint", "CONSTRAINED")),
        (["svt", "trainval"], False),
        (["synth", "val"], None),
    ],
)
def test_the_splits_name_says_whether_it_is_shuffled(dataset, names, expected):
    for name in names:
        out = dataset(["a"], split=name)
    if expected is not None:
        assert is_shuffled(out, names[0]) is expected
        return
    with pytest.raises(UsageError, match=f"'{names[0]}'.*shuffle=True.*shuffle=False"):
        is_shuffled(out, names[0])
    data = shardkit.open(out, names[0])
    assert len(data.batches(1, shuffle=True)) == len(shardkit.mix([data]).batches(1)) == len(data.torch_dataset()) == 1


def test_what_a_holdout_made_is_not_shuffled(corpus, out):
    write(corpus.manifest, out, split="synth", holdout="spare=20%,train_dev=20%")
    assert not is_shuffled(out, "spare") and not is_shuffled(out, "train_dev")
    with pytest.raises(UsageError, match="shuffle="):
        is_shuffled(out, "synth")


def test_shards_that_are_sorted_by_class_are_mixed_from_a_bucket(corpus, tmp_path, out):
    rows = [("d0/0.jpg", row // 200) for row in range(20_000)]
    write(corpus.listing(tmp_path / "m.txt", rows), out, root=corpus.root, labels="class", shuffle=False, resize=4)
    memory = fsspec.filesystem("memory")
    memory.pipe({f"memory://sorted/{name}": data for name, data in tree(out).items()})
    try:
        batches = list(shardkit.open("memory://sorted").batches(256, fields=("label", "index")))
    finally:
        memory.rm("memory://sorted", recursive=True)
    # A global shuffle has 92 of the 100 classes in a batch, and long blocks have 40.
    assert np.mean([len(set(labels)) for labels, _ in batches[:-2]]) > 70
    assert min(len(set(labels)) for labels, _ in batches) > 25
    assert sorted(np.concatenate([index for _, index in batches])) == list(range(20_000))
