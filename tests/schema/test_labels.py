"""Text and classes as ids: alphabets, unknown characters and limits on length."""

import pickle
import unicodedata

import numpy as np
import pytest
from hypothesis import given, strategies as st

import shardkit
from helpers import GOOD_IMAGES, LOWER, WORDS
from shardkit import Alphabet
from shardkit.errors import LabelError, UsageError
from shardkit.schema.spelling import FORMS, normalised_characters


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
    assert list(texts.values()) == ["gate", "no7", "aa", "", "bookkeeper"]  # one was empty as it was stored
    assert (loader.stripped, loader.left_out) == ({".": 1, "!": 1, "ß": 1, "字": 1}, {"empty": 1})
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


def test_a_repeated_character_takes_a_time_step_more(write_images, out):
    write_images(GOOD_IMAGES, "good/0.jpg\tabcd\ngood/1.jpg\tabbd\n")
    assert [list(texts) for texts in shardkit.open(out).batches(2, time_steps=4, fields="text")] == [["abcd"]]


def test_an_alphabet_in_a_checkpoint_of_the_first_release_loads():
    pickled = b"cshardkit.alphabet\nAlphabet\n)\x81(dVcharacters\nVabc\nsVblank\nVlast\nsb."
    assert pickle.loads(pickled) == Alphabet("abc", blank="last")


CAFE = ["Caf\u00e9", "Cafe\u0301"]


@pytest.mark.parametrize("unknown", ["strip", "skip", "error"])
@pytest.mark.parametrize(("alphabet", "expected"), [("Cafe\u00e9", CAFE[0]), ("Cafe\u0301", CAFE[1])])
def test_a_label_is_spelled_as_the_alphabet_spells_it(dataset, alphabet, expected, unknown):
    data = shardkit.open(dataset(CAFE), alphabet=alphabet, unknown=unknown)
    assert epoch(data, max_label_length=len(expected))[1] == {0: expected, 1: expected}


def test_both_spellings_are_stripped_alike_and_kept_by_default(dataset):
    out = dataset(CAFE)
    assert epoch(shardkit.open(out, alphabet=LOWER, fold_case=True, unknown="strip"))[1] == {0: "caf", 1: "caf"}
    assert list(epoch(shardkit.open(out))[1].values()) == CAFE


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normalize_gives_one_form_and_an_alphabet_for_it(dataset, form):
    texts = ["Cafe\u0301", "\ufb01\uff21", "Vi\u00ea\u0323t", "\u1112\u1161\u11ab", "\uff76\uff9e", "\u00c5"]
    data = shardkit.open(dataset(texts), normalize=form)
    assert list(epoch(data)[1].values()) == [unicodedata.normalize(form, text) for text in texts]
    assert [sample.text for sample in data] == texts


@given(
    st.text(
        "aeoA\u00ea\u01a1\u0301\u0302\u0323\u031b\u0345\u03b1\u0b47\u0b3e\u1100\u1161\u11a8\uac00\ufb01", max_size=8
    ),
    st.sampled_from(FORMS),
)
def test_the_normalised_alphabet_has_every_character_and_keeps_its_ids(text, form):
    stored = "".join(sorted(set(text)))
    characters = normalised_characters(stored, form)
    assert set(unicodedata.normalize(form, text)) <= set(characters)
    assert normalised_characters(stored + "u\u0308", form).startswith(characters)


@pytest.mark.parametrize("alphabet", [Alphabet("abc"), Alphabet("abc", "last")])
def test_a_batch_is_decoded_with_the_probabilities_that_ctc_gives(alphabet):
    import torch

    logits = 3 * torch.randn(40, 9, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    lengths = torch.arange(40) % 9 + 1
    texts = [alphabet.decode_ctc(frames[:length]) for frames, length in zip(logits, lengths, strict=True)]
    assert alphabet.decode_ctc(logits, lengths) == alphabet.decode_ctc(logits.argmax(2), lengths) == texts
    ids, counts = torch.tensor(alphabet.encode("".join(texts))), torch.tensor(list(map(len, texts)))
    log_probabilities = logits.detach().log_softmax(2)
    losses = torch.nn.functional.ctc_loss(
        log_probabilities.transpose(0, 1), ids, lengths, counts, alphabet.blank_id, "none"
    )
    for scores in logits, log_probabilities, log_probabilities.exp().numpy():
        read, confidences = alphabet.decode_ctc(scores, lengths, confidence=True)
        assert (read, confidences) == (texts, pytest.approx((-losses).exp().numpy(), rel=1e-4))
    assert alphabet.decode_ctc(logits[8], confidence=True) == (texts[8], pytest.approx(confidences[8]))


def test_frames_that_could_be_misread_are_refused():
    alphabet, ids = Alphabet("ab"), np.array([[1, 0, 1], [2, 2, 0]])
    assert alphabet.decode_ctc(ids, [3, 3]) == ["aa", "b"]
    assert alphabet.decode_ctc(np.eye(3, dtype=int)) == alphabet.decode_ctc(np.int8(np.eye(3) * 90 - 40)) == "ab"
    assert alphabet.decode_ctc([]) == ""
    for call, message in (
        (lambda: alphabet.decode_ctc(ids), "lengths="),
        (lambda: alphabet.decode_ctc(np.zeros((5, 2, 3)), [5, 5]), "batch comes first"),
        (lambda: alphabet.decode_ctc(np.zeros((2, 3, 5))), r"\(batch, steps, 3\)"),
        (lambda: alphabet.decode_ctc([1, 2], confidence=True), "needs the scores"),
    ):
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.parametrize(
    ("kept", "stored"),
    [
        ("5k\u2126", "5k\u2126!"),
        ("5k\u2126", "5k\u03a9"),
        ("ti\u00ea\u0301ng", "ti\u00ea\u0301ng!"),
        ("ti\u00ea\u0301ng", "ti\u1ebfng"),
        ("\u0958\u0932", "\u0958\u0932!"),
        ("\u0958\u0932", "\u0915\u093c\u0932"),
        ("\ud55c", "\u1112\u1161\u11ab"),
    ],
)
def test_respelling_loses_no_letter_that_the_alphabet_has(dataset, kept, stored):
    assert epoch(shardkit.open(dataset([stored]), alphabet=kept, unknown="strip"))[1] == {0: kept}
