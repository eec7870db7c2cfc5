"""Whatever says that rows belong to different splits is followed, or the run is refused with a way out."""

import re
import shlex
import shutil

import pytest

import shardkit
from helpers import contents, lay, pixels, rejects, run, splits, write
from shardkit.errors import ManifestError, UsageError
from shardkit.names import split_named

IMAGES = dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"])
APART = {"train": ["a", "b"], "val": ["c"]}


def in_folders(*paths):
    return dict.fromkeys(paths) | {f"{path[:-4]}.gt.txt": path[-5] for path in paths}


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("annotation_train.txt", "train"),
        ("Training", "train"),
        ("val2017", "val"),
        ("testA", "test"),
        ("myTestSet.csv", "test"),
        ("testset-00001.tar", "test"),
        ("MINIVAL-0", "minival"),
        ("held-out", "heldout"),
        ("trainval", "trainval"),
        ("train_val.txt", "train_val"),
        *((name, None) for name in ("latest", "contest", "interval", "values", "trains", "device", "synth")),
    ],
)
def test_split_words(name, split):
    assert split_named(name) == split


WAYS = {
    "a column": ("m.csv", IMAGES | {"m.csv": "path,text,Split\na.jpg,a,Training\nc.jpg,c,VAL\nb.jpg,b,train\n"}),
    "names of lists": (
        "gt_val.txt gt_train.txt",
        IMAGES | {"gt_train.txt": "a.jpg\ta\nb.jpg\tb", "gt_val.txt": "c.jpg\tc"},
    ),
    "lists in one folder": (".", IMAGES | {"train.txt": "a.jpg\ta\nb.jpg\tb", "val.txt": "c.jpg\tc"}),
    "folders of lists": (
        "x_train/gt.txt x_val/gt.txt",
        dict.fromkeys(["x_train/a.jpg", "x_train/b.jpg", "x_val/c.jpg"])
        | {"x_train/gt.txt": "a.jpg\ta\nb.jpg\tb", "x_val/gt.txt": "c.jpg\tc"},
    ),
    "folders with a list each": (
        ".",
        dict.fromkeys(["train/a.jpg", "train/b.jpg", "val/c.jpg"])
        | {"train/labels.csv": "path,text\na.jpg,a\nb.jpg,b", "val/metadata.jsonl": '{"file_name":"c.jpg","text":"c"}'},
    ),
    "folders with label files": (".", in_folders("train/a.jpg", "train/b.jpg", "val/c.jpg")),
    "deeper folders": (".", in_folders("book1/train/a.jpg", "book2/train/b.jpg", "book2/val/c.jpg")),
    "a training folder that is divided again": (
        ".",
        in_folders("train/train/a.jpg", "train/train/b.jpg", "train/val/c.jpg"),
    ),
    "folders on the paths of several lists": (
        "x.txt y.txt",
        dict.fromkeys(["train/a.jpg", "train/b.jpg", "val/c.jpg"])
        | {"x.txt": "train/a.jpg\ta\ntrain/b.jpg\tb", "y.txt": "val/c.jpg\tc"},
    ),
    "folders on a list's paths": (
        "m.txt",
        dict.fromkeys(["dev/train/a.jpg", "dev/train/b.jpg", "dev/val/c.jpg"])
        | {"m.txt": "dev/train/a.jpg\ta\ndev\\train\\b.jpg\tb\ndev/val/c.jpg\tc"},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_named_splits_are_followed_taken_or_merged(tmp_path, way):
    names, files = WAYS[way]
    sources = [lay(tmp_path / "source", files) / name for name in names.split()]
    report = write(sources, tmp_path / "apart")
    assert splits(tmp_path / "apart") == APART
    assert any("goes to the split 'val'" in remark for one in report.manifests for remark in one.remarks)
    assert write(sources, tmp_path / "apart").unchanged
    assert write(sources, tmp_path / "apart", append=True).unchanged
    write(sources, tmp_path / "one", only_split="val", split="test")
    assert splits(tmp_path / "one") == {"test": ["c"]}
    write(sources, tmp_path / "merged", ignore_splits=True)
    assert {name: sorted(own) for name, own in splits(tmp_path / "merged").items()} == {"train": ["a", "b", "c"]}
    with pytest.raises(UsageError, match=r"would merge.*--only-split.*--ignore-splits"):
        write(sources, tmp_path / "refused", split="train")
    with pytest.raises(UsageError, match=r"no split 'test'.*val"):
        write(sources, tmp_path / "refused", only_split="test")
    with pytest.raises(UsageError, match="has a split 'val' of its own"):
        write(sources, tmp_path / "refused", holdout="val=10%")
    assert shardkit.check(sources, quiet=True).rows == 3


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_folder_of_class_folders_for_each_split(tmp_path, out, is_zipped):
    files = dict.fromkeys(["train/cat/1.jpg", "train/train/2.jpg", "valid/train/1.jpg", "valid/cat/3.jpg"])
    source = lay(tmp_path / "source", files | {"docs/about.md": "", ".git/x.png": None})
    write(shutil.make_archive(source, "zip", source) if is_zipped else source, out, dialect="class-folders")
    assert contents(out) == [("cat/1.jpg", 0), ("train/2.jpg", 1)]
    assert contents(out, "valid") == [("cat/3.jpg", 0), ("train/1.jpg", 1)]


@pytest.mark.parametrize("spelling", ["{kind}/{split}", "{split}/{kind}", "{split}_{kind}"])
def test_images_and_masks_by_split(tmp_path, out, spelling):
    files = {}
    for name, split in zip("abc", ["training", "training", "validation"], strict=True):
        files[f"{spelling.format(kind='images', split=split)}/{name}.jpg"] = None
        files[f"{spelling.format(kind='masks', split=split)}/{name}.png"] = pixels(0) // 100
    assert write(lay(tmp_path / "source", files), out).splits == {"train": 2, "validation": 1}


def test_a_test_folder_without_labels_can_be_left_alone(tmp_path, out):
    source = lay(tmp_path / "source", dict.fromkeys(["train/cat/1.jpg", "train/dog/2.jpg", "test/3.jpg"]))
    with pytest.raises(ManifestError, match="--only-split train"):
        write(source, out)
    assert write(source, out, only_split="train").splits == {"train": 2}


def test_out_may_lie_beside_the_splits(tmp_path):
    source = lay(tmp_path, dict.fromkeys(["train/a/1.jpg", "train/b/2.jpg", "val/a/3.jpg", "val/b/4.jpg"]))
    write(source, source / "train_shards")
    lay(source, {"val/b/5.jpg": pixels(50)})
    assert write(source, source / "train_shards", append=True).splits == {"train": 0, "val": 1}


@pytest.mark.parametrize(
    ("names", "files"),
    [
        ("test.txt", {"test.txt": "a.jpg\ta\nb.jpg\tb"}),
        ("synth.txt real.txt", {"synth.txt": "a.jpg\ta", "real.txt": "b.jpg\tb"}),
        ("my_train/x.txt y.txt", {"my_train/x.txt": "../a.jpg\ta", "y.txt": "b.jpg\tb"}),
        ("dev/x.txt dev/y.txt", {"dev/x.txt": "../a.jpg\ta", "dev/y.txt": "../b.jpg\tb"}),
        ("m.txt", {"m.txt": "train/a.jpg\ta\nother/b.jpg\tb", "train/a.jpg": None, "other/b.jpg": None}),
        ("m.txt", {"m.txt": "test/a.jpg\ta\ntest/x/b.jpg\tb", "test/a.jpg": None, "test/x/b.jpg": None}),
        ("train.txt", {"train.txt": "train/a.jpg\ta\nval/b.jpg\tb", "train/a.jpg": None, "val/b.jpg": None}),
        ("m.csv", {"m.csv": "path,text,split\na.jpg,a,all\nb.jpg,b,all"}),
    ],
)
def test_what_names_no_split_is_train(tmp_path, out, names, files):
    write([lay(tmp_path, IMAGES | files) / name for name in names.split()], out)
    assert splits(out) == {"train": ["a", "b"]}


def test_split_is_given_once_or_for_each_list(tmp_path, out):
    lay(tmp_path, IMAGES | {"synth.txt": "a.jpg\ta", "test_a.txt": "b.jpg\tb", "test_b.txt": "c.jpg\tc"})
    lists = [tmp_path / name for name in ("synth.txt", "test_a.txt", "test_b.txt")]
    assert run("write", *lists, out, "--split", "train", "--split", "auto", "--split", "hard")[0] == 0
    assert splits(out) == {"train": ["a"], "test": ["b"], "hard": ["c"]}
    with pytest.raises(UsageError, match="once for each of the 3"):
        write(lists, tmp_path / "other", split=["a", "b"])


def test_a_holdout_draws_from_train_alone_and_bad_rows_stay_with_their_split(corpus, tmp_path, out):
    rows = [f"{path},x{at},{'test' if at % 3 else 'train'}\n" for at, (path, _) in enumerate(corpus.rows[:90])]
    lay(tmp_path, {"m.csv": "".join(["path,text,split\n", *rows, "gone.jpg,x,test\n", "oops\n"])})
    report = write(tmp_path / "m.csv", out, root=corpus.root, holdout="val=30%")
    assert (report.splits["test"], report.splits["train"] + report.splits["val"]) == (60, 30)
    assert report.splits["val"] > 3
    assert [[one["path"] for one in rejects(out, split)] for split in ("val", "test")] == [["oops"], ["gone.jpg"]]
    only = write(tmp_path / "m.csv", tmp_path / "only", root=corpus.root, only_split="train")
    assert (only.rows, only.written, only.filtered, only.reasons) == (92, 30, 61, {"bad_row": 1})


COLUMN = "path,text,{}\na.jpg,a,train\nb.jpg,b,{}\nc.jpg,c,val\n"
LISTS = {"train.txt": "a.jpg\ta", "synth.txt": "b.jpg\tb", "val.txt": "c.jpg\tc"}
ALL = {"train": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("arguments", "files", "advice", "expected"),
    [
        ("train.txt synth.txt val.txt", LISTS, r"--only-split \w+", {"train": ["a"]}),
        ("train.txt synth.txt val.txt", LISTS, "--ignore-splits", ALL),
        ("train.txt val.txt --split x", LISTS, r"--only-split \w+", {"x": ["a"]}),
        ("train.txt val.txt --split x", LISTS, "--ignore-splits", {"x": ["a", "c"]}),
        ("m.csv", {"m.csv": COLUMN.format("split", "")}, "--ignore-splits", ALL),
        ("m.csv", {"m.csv": COLUMN.format("split", "训练")}, "--ignore-splits", ALL),
        (
            "m.csv",
            {"m.csv": COLUMN.format("SPLIT", "Rest")},
            r"--split-column \S+",
            {"train": ["a"], "Rest": ["b"], "val": ["c"]},
        ),
        (".", in_folders("train/d.jpg", "more/e.jpg"), r"--only-split \w+", {"train": ["d"]}),
        ("synth.txt ic_test/gt.txt", LISTS | {"ic_test/gt.txt": "../c.jpg\tc"}, r"--only-split \w+", {"test": ["c"]}),
        ("m.txt", {"m.txt": "a.jpg\ta\ntest/d.jpg\td", "test/d.jpg": None}, r"--only-split \w+", {"test": ["d"]}),
    ],
)
def test_a_refusals_own_advice_works(tmp_path, out, monkeypatch, arguments, files, advice, expected):
    monkeypatch.chdir(lay(tmp_path / "source", files if arguments == "." else IMAGES | files))
    status, said = run("write", *arguments.split(), out)
    assert status != 0
    assert run("write", *arguments.split(), out, *shlex.split(re.findall(advice, said)[-1]))[0] == 0
    assert splits(out) == expected


def test_a_dataset_gives_one_split_or_all_in_one(tmp_path, out):
    write(lay(tmp_path / "source", WAYS["a column"][1]) / "m.csv", out)
    write(out, tmp_path / "one", only_split="val", split="test")
    write(out, tmp_path / "all", ignore_splits=True)
    assert (splits(tmp_path / "one"), splits(tmp_path / "all")) == ({"test": ["c"]}, {"train": ["a", "c", "b"]})
    with pytest.raises(UsageError, match="of its own"):
        write(out, tmp_path / "refused", holdout="val=50%")


def test_the_names_of_adopted_shards(written, tmp_path):
    shard = next(written.glob("train-00004.*"))
    for name in "trainset-0", "testset-0", "minival-0", "holdout-0", "other-0":
        shutil.copy(shard, tmp_path / f"{name}{shard.suffix}")
    with pytest.raises(ManifestError, match=r"'other-0.*names no split.*--shards"):
        shardkit.index(tmp_path, quiet=True)
    with pytest.raises(UsageError, match="would merge"):
        shardkit.index(tmp_path, split="train", quiet=True)
    shardkit.index(tmp_path, shards="other*", split="train", quiet=True)
    assert shardkit.index(tmp_path, quiet=True).splits == {"holdout": 20, "minival": 20, "train": 40, "test": 20}


def test_a_training_folder_that_is_divided_again_beside_a_test_folder(tmp_path, out):
    write(lay(tmp_path / "source", in_folders("train/train/a.jpg", "train/val/b.jpg", "test/c.jpg")), out)
    assert splits(out) == {"train": ["a"], "val": ["b"], "test": ["c"]}


@pytest.mark.parametrize("value", ["", "tarin"])
def test_an_odd_split_cell_is_named_by_its_line(tmp_path, out, value):
    with pytest.raises(ManifestError, match="line 3"):
        write(lay(tmp_path, IMAGES | {"m.csv": COLUMN.format("split", value)}) / "m.csv", out)


def test_each_list_finds_its_images_in_the_folder_of_its_split(tmp_path, out):
    files = {"train/1.png": pixels(1), "val/1.png": pixels(2), "train.txt": "1.png\ta", "val.txt": "1.png\tb"}
    source = lay(tmp_path / "source", files)
    write(source, out)
    for split in "train", "val":
        assert shardkit.open(out, split)[0].image == (source / split / "1.png").read_bytes()


def test_datasets_are_merged_unless_a_name_says_otherwise(tmp_path, out):
    lay(tmp_path, IMAGES | LISTS)
    for manifest, name in ("train.txt", "one"), ("synth.txt", "two"), ("val.txt", "val"):
        write(tmp_path / manifest, tmp_path / name)
    assert write([tmp_path / "one", tmp_path / "two"], tmp_path / "both").splits == {"train": 2}
    with pytest.raises(ManifestError, match=r"named for the split 'val'.*--split once for each"):
        write([tmp_path / "one", tmp_path / "val"], out)
    write([tmp_path / "one", tmp_path / "val"], out, split=["train", "val"])
    assert splits(out) == {"train": ["a"], "val": ["c"]}


@pytest.mark.parametrize(
    ("runs", "grown", "split"),
    [
        (["train.txt val.txt"], "val.txt", "val"),
        (["train.txt"], "val.txt", "val"),
        (["train.txt", "synth.txt --split hard"], "synth.txt", "hard"),
        (["train.txt val.txt"], "train.txt", "train"),
        (["val.txt"], "val.txt", "train"),
        (["train.txt"], "synth.txt", "train"),
    ],
)
def test_another_splits_list_is_not_appended_to_train(tmp_path, out, monkeypatch, runs, grown, split):
    monkeypatch.chdir(lay(tmp_path, IMAGES | LISTS))
    for arguments in runs:
        assert run("write", *arguments.split(), out)[0] == 0
    lay(tmp_path, {grown: LISTS[grown] + "\nd.jpg\td", "d.jpg": pixels(50)})
    status, said = run("write", grown, out, "--append")
    assert (status == 0) == (split == "train")
    if status:
        assert run("write", grown, out, "--append", *re.search(r"--split \w+", said)[0].split())[0] == 0
    assert "d" in splits(out)[split]


@pytest.mark.parametrize("inside", ["train", "train/cat"])
def test_a_dataset_among_images_never_hides_them(tmp_path, inside):
    source = lay(tmp_path, dict.fromkeys(["train/cat/1.jpg", "train/dog/2.jpg", "val/cat/3.jpg", "val/dog/4.jpg"]))
    with pytest.raises(ManifestError, match=r"1\.jpg.*would not be read"):
        write(source, source / inside, overwrite=True)
    assert write(source, source / "shards").splits == {"train": 2, "val": 2}


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_folder_that_only_wraps_another_names_that(tmp_path, out, is_zipped):
    files = ["pets/train/cat/1.jpg", "pets/train/dog/2.jpg", "pets/val/cat/3.jpg", "pets/val/dog/4.jpg"]
    source = lay(tmp_path / "source", dict.fromkeys(files))
    with pytest.raises(ManifestError, match="only one folder") as refusal:
        write(shutil.make_archive(source, "zip", source) if is_zipped else source, out)
    assert write(str(refusal.value).split()[-1], out).splits == {"train": 2, "val": 2}


def test_only_split_takes_what_a_column_in_a_splits_folder_names(tmp_path, out):
    files = {f"train/{name}": data for name, data in WAYS["a column"][1].items()}
    write(lay(tmp_path / "source", files | {"test/d.jpg": None, "test/m.txt": "d.jpg\td"}), out, only_split="val")
    assert splits(out) == {"val": ["c"]}
