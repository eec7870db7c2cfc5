"""A rewrite changes only what was asked, no advice loses finished data, and no option is ignored."""

import json
import os

import pytest

import shardkit
from helpers import Crash, contents, lay, pixels, rejects, run, splits, tree, write
from shardkit.dataset.index import Index
from shardkit.errors import OutputError, UsageError


@pytest.fixture
def put(corpus, tmp_path, out):
    return lambda rows, **options: write(corpus.listing(tmp_path / "m.txt", rows), out, root=corpus.root, **options)


def settings_of(location):
    runs = json.loads((location / "shardkit.json").read_text())["runs"]
    return {run["split"]: run["settings"] | {"splits": None} for run in runs}


@pytest.mark.parametrize("in_place", [False, True])
def test_relabelling_changes_nothing_but_labels(corpus, put, tmp_path, out, in_place):
    gone = [(f"gone{at}.jpg", "x") for at in range(15)]
    put(corpus.rows[:40] + gone, resize="8x16", channels=1, store="raw", seed=3, max_bad=15, holdout="dev=20%")
    put(corpus.rows[40:60], split="val", format="webdataset", shard_size=7, shuffle=False)
    before, settings, info = tree(out), settings_of(out), shardkit.info(out)
    target = out if in_place else tmp_path / "new"
    fixes = lay(tmp_path, {"fixes.txt": f"{corpus.rows[45][0]}\tA"}) / "fixes.txt"
    write(out, target, relabel=fixes, overwrite=in_place)
    after = tree(target)
    assert after.keys() == before.keys()
    changed = {name for name in before if after[name] != before[name]}
    assert changed == {"shardkit.json", "val-00000.tar", "__shardkit__/val-00000.tar.npy"}
    assert settings_of(target) == settings
    assert shardkit.info(target).splits["train"].rejects == info.splits["train"].rejects
    grown = corpus.listing(tmp_path / "grown.txt", corpus.rows[:40] + gone + corpus.rows[100:103])
    report = write(grown, target, root=corpus.root, append=True)
    assert (report.written, report.rejected) == (3, 15)
    assert {sample.format for sample in shardkit.open(target)} == {"raw"}


def test_the_mask_rule_is_remembered_by_copies_and_asked_of_other_splits(tmp_path, out):
    lay(tmp_path, {"a.jpg": None, "b.jpg": None, "m.png": pixels(0) // 128 * 255})
    lay(tmp_path, {"a.txt": "a.jpg m.png", "b.txt": "b.jpg m.png"})
    write(tmp_path / "a.txt", out, mask_map="0=0,255=1")
    write(out, out, format="webdataset", overwrite=True)
    for options in {"append": True}, {"split": "val"}:
        with pytest.raises(UsageError, match="--mask-map"):
            write(tmp_path / "b.txt", out, **options)
    assert write(tmp_path / "b.txt", out, split="val", mask_map="0=0,255=1").mask_values == [0, 1]


def test_a_link_to_out_is_out(corpus, put, tmp_path, out):
    put(corpus.rows[:20])
    put(corpus.rows[20:30], split="val")
    before = tree(out)
    (tmp_path / "latest").symlink_to(out)
    (tmp_path / "links").mkdir()
    for entry in out.iterdir():
        (tmp_path / "links" / entry.name).symlink_to(entry)
    for source, target in ("latest", "out"), ("out", "latest"), ("links", "out"):
        with pytest.raises(UsageError, match="would replace split 'val'"):
            write(tmp_path / source, tmp_path / target, split="train", holdout="val=10%", overwrite=True)
    with pytest.raises(OutputError, match="link into the dataset"):
        write(corpus.manifest, tmp_path / "links", overwrite=True)
    assert tree(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("above", ["", "train/"])
def test_a_folder_of_images_is_not_its_own_out(tmp_path, overwrite, above):
    source = lay(tmp_path / "pets", dict.fromkeys([f"{above}a/1.jpg", f"{above}b/2.jpg"]))
    before = tree(source)
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(UsageError, match="both OUT and a folder of images"):
        write(source, tmp_path / "link", overwrite=overwrite)
    assert tree(source) == before


def test_an_append_discards_an_unfinished_one_and_keeps_what_is_finished(corpus, put, out, monkeypatch):
    put(corpus.rows[:50])
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Index, "save", lambda *_: (_ for _ in ()).throw(Crash))
        put(corpus.rows[50:80], append=True, holdout="val=30%")
    put(corpus.rows[50:90], append=True, holdout="val=30%")
    assert sorted(contents(out) + contents(out, "val")) == sorted(corpus.rows[:90])
    assert shardkit.verify(out, quiet=True).ok


def test_overwrite_is_not_advised_where_it_would_lose_later_samples(corpus, put, out):
    put(corpus.rows[:5])
    assert "--overwrite" in str(put(corpus.rows[:5]))
    put(corpus.rows[5:9], append=True)
    assert "--overwrite" not in str(put(corpus.rows[:5]))
    with pytest.raises(OutputError, match="--overwrite would replace the 9 samples of 'train'"):
        put(corpus.rows[:6])
    os.remove(out / "train-00000.tfrecord")
    with pytest.raises(OutputError, match=r"is missing.*new folder"):
        put(corpus.rows[:5])
    assert "--overwrite" not in str(shardkit.verify(out, quiet=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("write LIST NEW --drop x", "unrecognized"),
        ("write LIST NEW --over", "unrecognized"),
        ("write LIST NEW --format tfrecord --format webdataset", "--format is given more than once"),
        ("write OUT NEW --relabel LIST --relabel LIST", "--relabel is given more than once"),
        ("write LIST NEW --split a --split b", "once for each"),
        ("ls OUT --split a --split train", "more than once"),
        ("write OUT NEW --root .", "--root would do nothing"),
        ("write OUT NEW --drop-prefix d0", "--drop-prefix would do nothing"),
        ("write OUT NEW --dialect tab", "--dialect would do nothing"),
        ("write LIST NEW --first-id 1", "--first-id"),
        ("write LIST NEW --charset-encoding gbk", "--charset-encoding"),
        ("write LIST NEW --seed 3 --no-shuffle", "not both"),
        ("write LIST NEW --workers 2 --cluster 127.0.0.1:9", "not both"),
        ("write LIST NEW --only-split train --ignore-splits", "--only-split"),
        ("doctor OUT --root .", "--root is for a manifest"),
        ("doctor LIST --size 32", "--size is for a dataset"),
    ],
)
def test_no_option_is_ignored_or_abbreviated(corpus, data, out, arguments, message):
    places = {"LIST": corpus.manifest, "OUT": data.shards.store.url, "NEW": out}
    status, said = run(*(places.get(word, word) for word in arguments.split()))
    assert (status, message in said) == (2, True), said


def test_root_and_drop_prefix_apply_to_the_fixes(corpus, put, tmp_path, out):
    put(corpus.rows[:3])
    fixes = lay(tmp_path, {"fixes.txt": "C:\\theirs\\1.jpg\tmended"}) / "fixes.txt"
    write(out, out, relabel=fixes, drop_prefix="C:\\theirs", root=corpus.root / "d0", overwrite=True)
    assert splits(out) == {"train": [corpus.rows[0][1], "mended", corpus.rows[2][1]]}


def test_a_copy_into_a_dataset_renumbers_its_rejects_with_its_rows(corpus, put, tmp_path, out):
    put([corpus.rows[0], ("gone.jpg", "x"), corpus.rows[1]])
    write(corpus.manifest, tmp_path / "other")
    assert write(out, tmp_path / "other", split="val").rejected == 0
    assert sorted(sample.row for sample in shardkit.open(tmp_path / "other", "val")) == [300, 302]
    assert [one["row"] for one in rejects(tmp_path / "other", "val")] == [301]


def test_python_callers_see_what_was_guessed(corpus, tmp_path, capsys):
    manifest = lay(tmp_path, {"m.csv": "Our crops\nfile;text\nd0/0.jpg;a\n"}) / "m.csv"
    [reading] = write(manifest, tmp_path / "quiet", root=corpus.root).manifests
    assert (reading.dialect, reading.labels, reading.rows, reading.titles) == ("csv", "text", 1, 2)
    assert "semicolon-separated" in reading.remarks[0]
    assert capsys.readouterr().err == ""
    shardkit.write(manifest, tmp_path / "told", root=corpus.root)
    assert reading.remarks[0] in capsys.readouterr().err
