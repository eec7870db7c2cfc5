"""Holdouts, appends, charsets, and datasets as sources."""

import json
import shutil

import numpy as np
import pytest

import shardkit
from helpers import cli, contents, lay, rejects, shard_files, tree, write
from shardkit.errors import ManifestError, OutputError, TooManyRejects, UsageError


@pytest.fixture
def put(corpus, tmp_path, out):
    """Writes some rows, whose images are the corpus's."""
    return lambda rows, to=out, **options: write(
        corpus.listing(tmp_path / "m.txt", rows), to, **{"root": corpus.root} | options
    )


def paths(location, split):
    return {path for path, _ in contents(location, split)}


def test_a_holdout_goes_by_the_path_alone(corpus, put, tmp_path, out):
    report = put(corpus.rows, holdout="val=20%,test=10%", shard_size=50)
    sides = {split: paths(out, split) for split in ("train", "val", "test")}
    assert report.splits == {split: len(own) for split, own in sides.items()}
    assert report.splits == {"train": 203, "val": 66, "test": 31}
    assert set().union(*sides.values()) == {path for path, _ in corpus.rows}
    assert sorted(sample.row for split in sides for sample in shardkit.open(out, split)) == list(range(300))
    assert put(corpus.rows, holdout="val=20%,test=10%", shard_size=50).unchanged
    moved = shutil.copytree(corpus.root, tmp_path / "moved")
    spellings = ["./{}", "d0/../{}", f"{moved}/{{}}"]
    rows = [
        (spellings[at % 3].format(path).replace("/", "\\", at % 2), "x") for at, (path, _) in enumerate(corpus.rows)
    ]
    put(rows[::-1], tmp_path / "other", root=moved, holdout={"val": 0.2}, seed=5)
    names = [
        {path.replace("\\", "/").rpartition("/")[2] for path in own}
        for own in (paths(tmp_path / "other", "val"), sides["val"])
    ]
    assert names[0] == names[1]


def test_a_holdout_that_gets_no_good_row(corpus, put, out):
    assert put(corpus.rows[:3], holdout="val=0.1%").splits == {"train": 3, "val": 0}
    assert shardkit.open(out).splits == ["train"]


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_an_append_adds_only_what_is_new(corpus, put, out, format, shuffle):
    old = [*corpus.rows[:200], ("gone.jpg", "x")]
    put(old, format=format, shard_size=60, resize=16, channels=1, shuffle=shuffle)
    before, reader = shard_files(out), shardkit.open(out)
    batches = iter(reader.batches(50, size=(16, 50), workers=1))
    next(batches)
    new = [(path, label + "!") for path, label in corpus.rows[200:]]
    report = put([(f"./{path}", label) for path, label in old] + new, append=True)
    assert (report.rows, report.written, report.rejected, report.filtered, report.skipped) == (301, 100, 1, 200, 200)
    assert before.items() <= shard_files(out).items()
    grown = shardkit.open(out)
    assert [shard.count for shard in grown.shards.shards] == [60, 60, 60, 20, 60, 40]
    assert grown.alphabet.characters == reader.alphabet.characters + "!"
    assert {(sample.height, sample.channels) for sample in grown} == {(16, 1)}
    assert contents(out) == corpus.rows[:200] + new
    assert len(list(batches)) == 3
    after = tree(out)
    assert put([(f"./{path}", label) for path, label in old] + new, append=True).unchanged
    assert put(new, append=True).unchanged
    assert tree(out) == after
    assert len(rejects(out)) == len(rejects(out, "train.2")) == 1


def test_an_append_keeps_the_holdout(corpus, put, tmp_path, out):
    put(corpus.rows[:150], holdout="val=20%")
    assert put(corpus.rows, append=True, seed=3).skipped == 150
    put(corpus.rows, tmp_path / "whole", holdout="val=20%")
    assert all(paths(out, split) == paths(tmp_path / "whole", split) for split in ("train", "val"))


def test_appends_that_are_refused_change_nothing(corpus, put, tmp_path, out):
    put(corpus.rows[:50])
    before = tree(out)
    with pytest.raises(OutputError, match=f"line 2.*stored as '{corpus.rows[3][1]}'.*'other'.*--relabel"):
        put([corpus.rows[60], (str(corpus.root / corpus.rows[3][0]), "other")], append=True)
    for options in {"format": "webdataset"}, {"resize": 16}, {"overwrite": True}:
        with pytest.raises(UsageError, match="append"):
            put(corpus.rows, append=True, **options)
    assert tree(out) == before
    with pytest.raises(TooManyRejects):
        put(corpus.rows[:50] + [(f"new/{row}.jpg", "x") for row in range(20)], append=True)
    assert contents(out) == corpus.rows[:50]


def test_an_image_in_two_splits_is_reported(corpus, put, tmp_path, out):
    put(corpus.rows[:50])
    manifest = corpus.listing(tmp_path / "val.txt", [(path[3:], "x") for path, _ in corpus.rows[47:60]])
    done = cli("write", manifest, out, "--root", corpus.root / "d0", "--split", "val", "--quiet")
    assert f"Split 'train' also has the images of 3 rows, such as {corpus.root}/d0/47.jpg" in done.stdout


def test_a_charset_fixes_the_ids(corpus, put, tmp_path, out):
    charset = lay(tmp_path, {"c.txt": "blank\nz\nb\nz\na\n", "other.txt": "blank\nb\nz\n"}) / "c.txt"
    first, second, third = (path for path, _ in corpus.rows[:3])
    put([(first, "4 2 1")], charset=charset)
    assert next(iter(shardkit.open(out).batches(1, fields="label"))).tolist() == [[4, 2, 1]]
    report = put([(second, "ab"), (third, "é")], append=True)
    assert report.reasons == {"unknown_character": 1}
    put([(third, "é")], append=True, extend_charset=True)
    data = shardkit.open(out)
    assert data.alphabet.characters == shardkit.mix([data, data]).alphabet.characters == "zbzaé"
    with pytest.raises(OutputError, match="an id never changes"):
        put([(first, "1 2")], charset=tmp_path / "other.txt", split="val")


def test_a_charset_that_counts_from_zero_has_the_blank_last(corpus, put, tmp_path, out):
    put([(corpus.rows[0][0], "1 2")], charset=lay(tmp_path, {"c.txt": "<UNK>\na\nb\n<BLK>"}) / "c.txt")
    data = shardkit.open(out)
    assert (data[0].label, data.alphabet.encode("ab"), data.alphabet.blank_id) == ("ab", [1, 2], 3)


def test_a_dataset_is_a_source(corpus, put, tmp_path, out):
    root = shutil.copytree(corpus.root, tmp_path / "images")
    put([("gone.jpg", "?"), *corpus.rows[:200]], root=root, shard_size=30, holdout="val=10%")
    put([(path, "+") for path, _ in corpus.rows[200:250]], root=root, append=True)
    root.rename(tmp_path / "away")
    assert cli("write", out, tmp_path / "tar", "--format", "webdataset", "--workers", 2).returncode == 0
    for split in "train", "val":
        assert list(shardkit.open(tmp_path / "tar", split)) == list(shardkit.open(out, split))
    assert shardkit.open(tmp_path / "tar").alphabet == shardkit.open(out).alphabet
    assert shardkit.open(tmp_path / "tar").shards.shards[0].count == 30
    write(tmp_path / "tar", tmp_path / "raw", split="val", resize="16x40", channels=1, store="raw")
    write(tmp_path / "raw", tmp_path / "png", store="png", seed=1)
    raw, original = (
        next(iter(shardkit.open(one, "val").batches(99, size=(16, 40), channels=1))) for one in (tmp_path / "raw", out)
    )
    assert np.array_equal(raw["image"], original["image"])
    assert contents(tmp_path / "png") == contents(out, "val")
    (tmp_path / "away").rename(root)
    assert put(corpus.rows[:200] + corpus.rows[290:], tmp_path / "tar", root=root, append=True).skipped == 200


@pytest.mark.parametrize("in_place", [False, True])
def test_relabelling(corpus, put, tmp_path, out, in_place):
    put(corpus.rows, holdout="val=10%")
    before, target = (
        {split: list(shardkit.open(out, split)) for split in ("train", "val")},
        out if in_place else tmp_path / "new",
    )
    fixes = {path: f"{at}" if at % 2 else f"ß,{at}" for at, (path, _) in enumerate(corpus.rows[::3])}
    (tmp_path / "fixes.jsonl").write_text(
        "".join(json.dumps({"row": 1, "path": f"./{path}", "label": label}) + "\n" for path, label in fixes.items())
    )
    characters = shardkit.open(out).alphabet.characters
    write(out, target, relabel=tmp_path / "fixes.jsonl", overwrite=in_place)
    for split, samples in before.items():
        expected = [(one.image, one.row, fixes.get(one.path, one.label)) for one in samples]
        assert [(one.image, one.row, one.label) for one in shardkit.open(target, split)] == expected
    assert shardkit.open(target).alphabet.characters.startswith(characters)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("d0/150.jpg\tx\n", "line 1: the dataset has no image"),
        ("d0/0.jpg\tx\nd0/0.jpg\ty\n", "line 2.*another label on line 1"),
        ("d0/0.jpg\tx\nd0/2.jpg\tx\noops\n", "line 3"),
        ("d0/1.jpg\tx\n", "could be .* or .*whole path"),
    ],
)
def test_fixes_that_do_not_fit_are_refused(corpus, put, tmp_path, out, text, message):
    put(corpus.rows[:3])
    put(corpus.rows[1:2], root=lay(tmp_path / "other", {"d0/1.jpg": None}), append=True)
    with pytest.raises(ManifestError, match=message):
        write(out, tmp_path / "new", relabel=lay(tmp_path, {"fixes.txt": text}) / "fixes.txt")


def test_class_ids_survive_a_copy(corpus, put, tmp_path, out):
    put([(corpus.rows[0][0], "fox")], labels="class")
    put([(corpus.rows[1][0], "ant")], labels="class", split="val")
    write(out, tmp_path / "val", split="val")
    assert contents(tmp_path / "val") == [(corpus.rows[1][0], 1)]


def test_a_holdout_survives_copies_and_takes_another_share(corpus, put, tmp_path, out):
    put(corpus.rows[:200], holdout="val=20%")
    put(corpus.rows[290:], split="extra")
    write(out, out, holdout="test=20%", overwrite=True)
    write(out, out, split="train", shard_size=7, overwrite=True)
    with pytest.raises(UsageError, match="would replace split 'val'"):
        write(out, out, split="train", holdout="val=50%", overwrite=True)
    assert put(corpus.rows, append=True).skipped == 210
    put(corpus.rows[:290], tmp_path / "whole", holdout="val=20%,test=20%")
    assert all(paths(out, split) == paths(tmp_path / "whole", split) for split in ("train", "val", "test"))
    assert put(corpus.rows, append=True, holdout="val=0%").unchanged


def test_ids_are_no_new_class_names(corpus, put, out):
    put([(corpus.rows[0][0], "fox")], labels="class")
    with pytest.raises(ManifestError, match="looks like an id"):
        put([(corpus.rows[1][0], "0")], labels="class", split="val")


def test_a_copy_does_not_resize_one_split_like_another(corpus, put, tmp_path, out):
    put(corpus.rows[:5], resize="8x8")
    put(corpus.rows[5:9], split="val")
    write(out, tmp_path / "copy", format="webdataset")
    assert list(shardkit.open(tmp_path / "copy", "val")) == list(shardkit.open(out, "val"))
