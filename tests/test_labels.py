"""Alphabets, filters and mixes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardkit
from helpers import indices, write
from shardkit import Alphabet
from shardkit.errors import LabelError, UsageError

WORDS = ["Gate", "no.7!", "aa", "ß字", "", "bookkeeper"]
LOWER = Alphabet("0123456789abcdefghijklmnopqrstuvwxyz", blank="last")


@pytest.fixture
def dataset(corpus, tmp_path):
    def make(texts, name="out", **options):
        manifest = corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", label) for label in texts])
        write(manifest, tmp_path / name, root=corpus.root, shuffle=False, shard_size=4, **options)
        return tmp_path / name

    return make


def epoch(data, **options):
    loader = data.batches(100, shuffle=False, **options)
    [batch] = loader
    assert [data.alphabet.decode(ids) for ids in batch["label"]] == batch["text"].tolist()
    assert batch["label_length"].tolist() == [len(text) for text in batch["text"]]
    return loader, dict(zip(batch["index"].tolist(), batch["text"], strict=True)), batch


@given(st.text(st.characters(codec="utf-8"), min_size=1), st.sampled_from(["first", "last"]))
def test_an_alphabet_round_trips(tmp_path_factory, text, blank):
    alphabet = Alphabet(text, blank)
    ids = alphabet.encode(text)
    assert alphabet.decode(ids) == text
    assert alphabet.decode_ctc([frame for id in ids for frame in (id, id, alphabet.blank_id)]) == text
    alphabet.save(file := tmp_path_factory.getbasetemp() / "alphabet.json")
    assert Alphabet.load(file) == alphabet


def test_ids_and_blanks():
    assert (Alphabet("ab").encode("ba"), Alphabet("ab").blank_id, len(Alphabet("ab"))) == ([2, 1], 0, 3)
    assert (LOWER.encode("0z"), LOWER.blank_id, len(LOWER)) == ([0, 35], 36, 37)
    assert LOWER.decode_ctc(np.eye(37)[[10, 10, 36, 10, 11]]) == "aab"
    with pytest.raises(LabelError, match="'G' in 'Gate'"):
        LOWER.encode("Gate")
    with pytest.raises(LabelError, match="37"):
        LOWER.decode([37])


def test_unknown_characters_are_refused_stripped_or_skipped(dataset):
    out = dataset(WORDS)
    with pytest.raises(LabelError, match=r"'G' in 'Gate'.*d0/0\.jpg"):
        shardkit.open(out, alphabet=LOWER).batches(2)
    loader, texts, batch = epoch(shardkit.open(out, alphabet=LOWER, fold_case=True, unknown="strip"))
    assert list(texts.values()) == ["gate", "no7", "aa", "", "", "bookkeeper"]
    assert (loader.stripped, loader.left_out) == ({".": 1, "!": 1, "ß": 1, "字": 1}, {})
    assert batch["label"][2].tolist() == [10, 10] + [36] * 8
    loader, texts, _ = epoch(shardkit.open(out, alphabet=LOWER, fold_case=True, unknown="skip"))
    assert (texts, loader.left_out) == ({0: "gate", 2: "aa", 4: "", 5: "bookkeeper"}, {"unknown": 2})


def test_case_folds_towards_the_alphabet(dataset):
    out = dataset(["Gate", "gAS"])
    assert shardkit.open(out, fold_case=True).alphabet.characters == "agset"
    assert epoch(shardkit.open(out, fold_case=True))[1] == {0: "gate", 1: "gas"}
    assert epoch(shardkit.open(out, alphabet="AEGST", fold_case=True))[1] == {0: "GATE", 1: "GAS"}


def test_labels_too_long_for_ctc_are_left_out(dataset):
    import torch

    data = shardkit.open(dataset(WORDS))
    _, _, batch = epoch(data)
    for steps in range(1, 15):
        scores, counts = torch.zeros(steps, len(WORDS), len(data.alphabet)), torch.tensor(batch["label_length"])
        losses = torch.nn.functional.ctc_loss(
            scores, torch.tensor(batch["label"]), [steps] * 6, counts.tolist(), reduction="none"
        )
        assert list(epoch(data, time_steps=steps)[1]) == np.flatnonzero(losses.isfinite()).tolist()
    loader, texts, _ = epoch(data, size=(32, 12), time_steps=lambda width: width // 4)
    assert (list(texts), loader.left_out) == ([2, 3, 4], {"too_long": 3})
    assert epoch(data, max_label_length=7)[2]["label"].shape == (5, 7)


def test_classes(dataset):
    names = shardkit.open(dataset(["dog", "cat", "dog"], "names", labels="class"))
    [batch] = names.batches(3, shuffle=False)
    assert (names.classes, batch["label"].tolist(), batch["text"].tolist()) == (
        ["cat", "dog"],
        [1, 0, 1],
        ["dog", "cat", "dog"],
    )
    both = shardkit.mix([names, shardkit.open(dataset(["ant", "dog"], "more", labels="class"))])
    [batch] = both.batches(5)
    assert [both.classes[label] for label in batch["label"]] == batch["text"].tolist()
    [batch] = shardkit.open(dataset([77, 3], "ids", labels="class")).batches(2, shuffle=False)
    assert batch["label"].tolist() == [77, 3]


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
