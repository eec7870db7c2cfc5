"""Several datasets, drawn from by weight."""

from collections import Counter

import numpy as np
import pytest

import shardkit
from helpers import LOWER, WORDS, indices
from shardkit.errors import LabelError, UsageError


@pytest.mark.parametrize("shuffle", ["global", "blocks"])
def test_a_mix(dataset, data, shuffle):
    small = shardkit.open(dataset(WORDS))
    mixed, options = (
        shardkit.mix([small, data], weights=[1, 1], samples_per_epoch=600),
        {"size": (8, 8), "channels": 1, "shuffle": shuffle},
    )
    assert mixed.alphabet.characters.startswith(small.alphabet.characters)
    seen = Counter()
    for batch in mixed.batches(40, **options):
        for source, index, label, image in zip(
            batch["source"], batch["index"], batch["label"], batch["image"], strict=True
        ):
            sample = (small, data)[source][index]
            assert mixed.alphabet.decode(label) == sample.label
            np.testing.assert_array_equal(image, shardkit.preprocess(sample.image, (8, 8), 1))
            seen[source, index] += 1
    assert seen == {(0, index): 50 for index in range(6)} | {(1, index): 1 for index in range(300)}
    halves = [indices(mixed.batches(20, rank=rank, world_size=2, start_step=5, **options)) for rank in range(2)]
    assert [first + second for first, second in zip(*halves, strict=True)] == indices(mixed.batches(40, **options))[5:]


def test_repeats_in_a_mix_get_their_own_augmentation(dataset):
    mixed = shardkit.mix([shardkit.open(dataset(["a"]))], samples_per_epoch=50)
    [batch] = mixed.batches(50, workers=0, transform=lambda sample, rng: {"image": rng.random((1, 1), np.float32)})
    assert len(np.unique(batch["image"])) == 50


def test_a_mix_takes_the_given_alphabet_and_refuses_two(dataset):
    out = dataset(["ab", "B"])
    given_one = shardkit.open(out, alphabet=LOWER, fold_case=True)
    assert shardkit.mix([shardkit.open(out, fold_case=True), given_one]).alphabet == LOWER
    with pytest.raises(LabelError, match="'B'"):
        shardkit.mix([shardkit.open(out), given_one]).batches(1)
    with pytest.raises(UsageError, match="different alphabets"):
        shardkit.mix([shardkit.open(out, alphabet="abB"), given_one])


def test_default_weights_go_by_the_samples_that_a_filter_leaves(dataset):
    mixed = shardkit.mix([shardkit.open(dataset(["a"] * 20, "a")), shardkit.open(dataset(["a", "too long"] * 10, "b"))])
    for shuffle in True, False:
        [(sources, own)] = mixed.batches(99, max_label_length=3, shuffle=shuffle, fields=("source", "index"))
        assert sorted(zip(sources, own, strict=True)) == [(0, n) for n in range(20)] + [(1, n) for n in range(0, 20, 2)]


def test_a_small_share_adds_up_across_epochs(data):
    mixed = shardkit.mix([data, data], weights=[99.6, 0.4], samples_per_epoch=100)
    loader = mixed.batches(30, fields="source")
    assert sum(sources.sum() for _ in range(50) for sources in loader) == 20
    with pytest.raises(UsageError, match="weights"):
        other = shardkit.mix([data, data], weights=[99.7, 0.3], samples_per_epoch=100)
        other.batches(30, fields="source").load_state_dict(loader.state_dict())
