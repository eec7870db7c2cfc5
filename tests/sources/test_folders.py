"""Sources that are no list, and paths that do not resolve."""

import shlex
import shutil

import lmdb
import pytest

import shardkit
from helpers import cli, contents, encoded, lay, pixels, read, rejects, tree, write
from shardkit.errors import Fault, ManifestError, StorageError, TooManyRejects, UsageError
from shardkit.sources.readers import walking


@pytest.mark.parametrize("kind", ["local", "s3", "sftp", "zip"])
def test_label_files_beside_images(place, tmp_path, out, kind):
    files = {"1.bin.png": None, "1.gt.txt": "\ufeff First line \r\n", "d/2.tif": None, "d/2.gt.txt": "007\n\n"}
    files |= {"3.png": None, "4.png": None, "4.gt.txt": "two\nlines\n", "5.gt.txt": "orphan", ".hidden.png": None}
    folder = place(kind, tree(lay(tmp_path / "in", files)))
    write(folder / "", out, storage_options=folder.options, max_bad=2)
    assert contents(out) == [("1.bin.png", " First line "), ("d/2.tif", "007")]
    assert [(one["path"], one["reason"]) for one in rejects(out)] == [("3.png", "no_label"), ("4.png", "bad_label")]


def test_orphans_are_reported(tmp_path, out):
    lay(tmp_path / "in", {"1.png": None, "1.gt.txt": "a", "2.gt.txt": "b"})
    assert "1 .gt.txt file with no image" in cli("write", tmp_path / "in", out).stderr


def test_a_list_of_paths_alone(tmp_path, out):
    lay(
        tmp_path,
        {"a.files": "t\\1.nrm.png\n", "t/1.nrm.png": None, "t/1.gt.txt": "x\n", "b.files": "2.png\n", "2.png": None},
    )
    assert read(tmp_path / "a.files") == [("t\\1.nrm.png", "x")]
    with pytest.raises(ManifestError, match=r"no label.*--labels none"):
        read(tmp_path / "b.files")
    assert write(tmp_path / "b.files", out, labels="none").written == 1


def test_a_folder_per_class(tmp_path, out, monkeypatch):
    monkeypatch.setattr(walking, "_SORTED_AT_ONCE", 3)
    names = [f"red fox/{number}.JPG" for number in range(8)] + ["cat/b.png"]
    write(lay(tmp_path / "in", dict.fromkeys([*names, "cat/._b.png", "README.txt"])), out)
    assert shardkit.open(out).classes == ["cat", "red fox"]
    assert contents(out) == [("cat/b.png", 0), *((name, 1) for name in names[:8])]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a.jpg", "val/b.jpg"], "'train/' looks like no class"),
        (["1/2/a.jpg", "2/2/b.jpg"], "more than one folder down"),
        (["a/1.jpg", "b/1.jpg", "gt.txt"], "'gt.txt', which may be the manifest"),
        (["a/data.mdb", "b/1.jpg"], "'a/data.mdb'"),
        (["a/1.jpg"], "fewer than two folders"),
    ],
)
def test_folders_that_may_be_no_classes(tmp_path, names, message):
    with pytest.raises(ManifestError, match=f"{message}.*--dialect class-folders"):
        read(lay(tmp_path, dict.fromkeys(names)))
    assert read(tmp_path, dialect="class-folders")[-1][1].isalnum()


def test_classes_may_share_their_file_names(tmp_path):
    names = ["mask/0.png", "mask/1.png", "no_mask/0.png", "no_mask/1.png"]
    assert [label for _, label in read(lay(tmp_path, dict.fromkeys(names)))] == ["mask", "mask", "no_mask", "no_mask"]


def test_several_pairs_of_folders_are_one_manifest(tmp_path):
    pairs = [("a_images/1.jpg", "a_masks/1.png"), ("b_images/1.jpg", "b_masks/1.bmp")]
    assert read(lay(tmp_path, {name: None for pair in pairs for name in pair})) == pairs


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,text\n1.jpg,007\n", "1.jpg": None},
        {"labels.json": '{"1.jpg": "007"}', "images/1.jpg": None},
    ],
)
def test_a_folder_with_its_usual_list(tmp_path, out, files):
    write(lay(tmp_path / "in", files), out)
    assert contents(out) == [("1.jpg", "007")]


def database(folder, entries):
    with lmdb.open(str(folder)) as environment, environment.begin(write=True) as transaction:
        for key, value in entries.items():
            transaction.put(key.encode(), value.encode() if isinstance(value, str) else value)
    return folder


def test_lmdb(corpus, tmp_path, out):
    entries = {f"label-{row:09d}": label for row, (_, label) in enumerate(corpus.rows, 1)}
    entries |= {f"image-{row + 1:09d}": corpus.image(row) for row in range(300)} | {"num-samples": "300"}
    del entries["label-000000007"], entries["image-000000009"]
    folder = database(tmp_path / "db", entries)
    before = tree(folder)
    assert cli("write", folder, out, "--workers", 2).returncode == 0
    assert [(one["line"], one["reason"]) for one in rejects(out)] == [(7, "no_label"), (9, "missing")]
    stored = {(sample.image, sample.label) for sample in shardkit.open(out)}
    assert stored == {(corpus.image(row), corpus.rows[row][1]) for row in range(300) if row not in (6, 8)}
    assert shardkit.check(folder / "data.mdb", quiet=True).missing == 1
    assert tree(folder) == before
    (folder / "data.mdb").write_bytes(before["data.mdb"][:100_000])
    with pytest.raises(StorageError, match="cut short"):
        read(folder)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"x": "y"}, "lacks num-samples"),
        ({"num-samples": "1", "label-000000001": "a", "label-000000002": "b"}, "more samples"),
        ({"num-samples": "999999999", "label-000000001": "a"}, "no labels from"),
        ({"num-samples": "1", "label-000000001": b"\xff"}, "label-000000001.*--encoding"),
    ],
)
def test_other_databases_are_refused(tmp_path, entries, message):
    with pytest.raises(ManifestError, match=message):
        read(database(tmp_path / "db", entries))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spelling", "place", "options"),
    [
        ("{}", "lists/imgs", "--root lists/imgs/"),
        ("crops/{}", "set/a/crops", "--root set/a/"),
        ("E:\\data\\crops\\{}", "lists/crops", "--drop-prefix E:/data/"),
        ("/home/ada/my set/{}", "pictures", "--root pictures/ --drop-prefix '/home/ada/my set/'"),
    ],
)
def test_the_options_that_a_message_offers_work(tmp_path, out, spelling, place, options):
    names = [f"{number}.jpg" for number in range(30)]
    lay(
        tmp_path,
        {f"{place}/{name}": None for name in names}
        | {"lists/m.txt": "".join(f"{spelling.format(name)}\tx\n" for name in names)},
    )
    for command in ("write", "lists/m.txt", out), ("check", "lists/m.txt"):
        done = cli(*command, cwd=tmp_path)
        assert f"With {options} they are found" in done.stderr + done.stdout
    assert cli("write", "lists/m.txt", out, *shlex.split(options), cwd=tmp_path).returncode == 0
    assert contents(out)[0] == (spelling.format("0.jpg"), "x")


def test_nothing_is_offered_that_does_not_work(tmp_path, out):
    tmp_path = lay(
        tmp_path / "far/from/others",
        {"images/0.jpg": None, "m.txt": "".join(f"{number}.jpg\tx\n" for number in range(30))},
    )
    with pytest.raises(TooManyRejects, match="if that is wrong, give --root"):
        write(tmp_path / "m.txt", out)


def test_a_leading_slash_may_mean_the_root(tmp_path, out):
    root = lay(tmp_path / "root", {"JPEGImages/a.jpg": None, "m.txt": "/JPEGImages/a.jpg x\n"})
    write(root / "m.txt", out)
    assert contents(out) == [("/JPEGImages/a.jpg", "x")]
    image = shutil.copy(root / "JPEGImages/a.jpg", tmp_path)
    lay(root, {image[1:]: encoded(pixels(9)), "m.txt": f"{image} x\n"})
    with pytest.raises(ManifestError, match=r"both.*--root /.*--drop-prefix /"):
        read(root / "m.txt")
    write(root / "m.txt", out, drop_prefix="/", overwrite=True)
    assert shardkit.open(out)[0].image == encoded(pixels(9))


def test_each_manifest_has_its_own_options(tmp_path, out):
    lay(
        tmp_path,
        {"a/1.jpg": None, "b/1.jpg": None, "a.txt": "1.jpg 1\n", "b.csv": '1.jpg,"x,y"\n', "l.txt": "no\nyes\n"},
    )
    options = "--root a --root b --dialect auto --dialect comma --lexicon l.txt --lexicon auto"
    assert cli("write", "a.txt", "b.csv", out, *options.split(), cwd=tmp_path).returncode == 0
    assert contents(out) == [("1.jpg", "yes"), ("1.jpg", '"x,y"')]
    assert len({sample.image for sample in shardkit.open(out)}) == 2
    with pytest.raises(UsageError, match="once for each of the 2"):
        write([tmp_path / "a.txt", tmp_path / "b.csv"], out, root=["a", "b", "c"])


def test_a_name_that_is_not_utf8_is_a_reject(tmp_path):
    lay(tmp_path, {"a/\udcff.jpg": None, "b/1.jpg": None})
    assert read(tmp_path) == [(1, Fault.BAD_NAME), ("b/1.jpg", "b")]
