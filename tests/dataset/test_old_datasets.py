"""Datasets of each format version, as that version wrote them. They are never written again."""

import json
import shutil
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

import shardkit
from helpers import contents, encoded, lay, pixels, tree, write
from odd_images import chunk
from shardkit.errors import DatasetError

VAL = [11, 17, 22, 28, 32, 39, 40, 43]
TEXT = [("0.jpg", "gate"), ("1.jpg", "007"), ("2.png", " é字"), ("3.jpg", ""), ("4.jpg", "مرحبا"), ("5.png", 'z"')]


@pytest.fixture(params=["v1/tfrecord", "v1/webdataset"])
def folder(request):
    return Path(__file__).parent / "released" / request.param


@pytest.mark.parametrize(("name", "split"), [("text", "train"), ("text", "val"), ("class", "train"), ("mask", "train")])
def test_every_picture_is_there(folder, name, split):
    assert shardkit.verify(folder / name, quiet=True).ok
    data = shardkit.open(folder / name, split)
    for sample, batch in zip(data, data.batches(1, channels=3, shuffle=False), strict=True):
        number = int(sample.path[0])
        original = pixels(number, 8, 12 + 4 * number, 3 if number % 2 else 1).reshape(8, 12 + 4 * number, -1)
        assert np.abs(batch["image"][0] - original.astype(int)).mean() < (16 if "jpg" in sample.path else 0.001)
        assert name != "mask" or np.array_equal(batch["mask"][0], pixels(number, 8, 12 + 4 * number) // 100)


def test_labels_and_ids_are_the_same(folder):
    assert contents(folder / "text") == TEXT
    assert shardkit.open(folder / "text").alphabet.encode("0gé字z") == [2, 6, 9, 10, 12]
    assert shardkit.info(folder / "text").splits["train"].rejects == {"missing": 1}
    assert contents(folder / "class") == [("0.jpg", 1), ("1.jpg", 0)]


def test_they_can_be_copied_and_added_to(folder, corpus, tmp_path, out):
    write(folder / "text", tmp_path / "copy")
    assert contents(tmp_path / "copy") == TEXT
    write(corpus.manifest, shutil.copytree(folder / "text", out), append=True)
    assert contents(out) == TEXT + corpus.rows


@pytest.fixture(params=["text", "mask"])
def held_out(request, tmp_path):
    """A dataset that version 1 wrote with --holdout val=20%, and the start of its manifests' addresses."""
    here, memory = Path(__file__).parent, fsspec.filesystem("memory")
    shutil.unpack_archive(here / "released/v1-holdouts.zip", tmp_path)
    with zipfile.ZipFile(here.parent / "golden/inputs.zip") as inputs:
        for home in "golden", "moved":
            memory.pipe({f"memory://{home}/{name}": inputs.read(name) for name in inputs.namelist()})
    yield tmp_path / request.param, request.param
    memory.rm(["memory://golden", "memory://moved"], recursive=True)


@pytest.mark.parametrize("home", ["golden", "moved"])
def test_a_holdout_goes_on_with_the_same_sides(held_out, tmp_path, home):
    old, kind = held_out
    before, format = tree(old), {"text": "tfrecord", "mask": "webdataset"}[kind]
    assert write(
        f"memory://golden/{kind}.txt", old, labels=kind, format=format, shard_size=16, holdout="val=20%"
    ).unchanged
    assert tree(old) == before
    report = write(f"memory://{home}/{kind}-grown.csv", old, labels=kind, append=True)
    assert report.skipped == sum(run["written"] for run in json.loads(before.pop("shardkit.json"))["runs"])
    assert before.items() <= tree(old).items()
    # As version 1 divides the whole of the grown list.
    assert [int(Path(path).stem) for path, _ in contents(old, "val")] == VAL
    assert shardkit.verify(old, quiet=True).ok
    assert write(f"memory://moved/{kind}-grown.csv", old, labels=kind, append=True).written == 0
    write(old, old, holdout="test=20%", overwrite=True)
    assert [int(Path(path).stem) for path, _ in contents(old, "val")] == VAL
    assert not list(old.rglob("*.hashes"))


@pytest.fixture
def let_through(tmp_path, monkeypatch):
    """Writes files into a dataset unchecked, as the first release's check stored some."""

    def let_through(files):
        lay(tmp_path, files | {"m.txt": "\tx\n".join([*files, ""])})
        with monkeypatch.context() as patch:
            patch.setattr("shardkit.images.recipe.check", lambda data: (data, (int(data[0] != 0xFF), 32, 64, 1)))
            patch.setattr("shardkit.writing.settings.CHECK_VERSION", None)
            write(tmp_path / "m.txt", tmp_path / "old", shuffle=False, workers=1)
        return tmp_path / "old"

    return let_through


def test_odd_files_from_an_earlier_check_load_and_a_copy_repairs_them(let_through, out, tf):
    jpeg, png = encoded(pixels(0)), encoded(pixels(0), "PNG")
    old = let_through({"a.jpg": jpeg[:2] + jpeg, "b.png": png[:33] + chunk(b"abcd", b"x") + png[33:]})
    write(old, out)
    expected = [shardkit.preprocess(jpeg), shardkit.preprocess(png)]
    np.testing.assert_array_equal(next(iter(shardkit.open(old).batches(2, shuffle=False)))["image"], expected)
    assert [sample.image for sample in shardkit.open(out)] == [jpeg, png]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"workers": 0, "transform": lambda one, rng: one}])
def test_a_sample_that_cannot_be_decoded_is_named(let_through, options):
    png = encoded(pixels(0), "PNG")
    old = let_through({"a.png": png, "b.png": png, "cut.png": png[:200], "d.png": png})
    message = r"train-00000\.tfrecord, record 2: cannot decode 'cut\.png' \(index 2\): the image is cut short"
    with pytest.raises(DatasetError, match=message):
        list(shardkit.open(old).batches(4, **options))


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_version_2_has_its_columns_and_labels(format, out):
    folder = Path(__file__).parent / "released/v2" / format
    expected = {"writer": "007", "kind": "b", "id": 2**63 - 1, "score": 0.1, "ok": True, "box": [1, -2], "curve": [0.5]}
    expected |= {"tags": ["y", "x"], "meta": {"a": [1, None]}}
    write(folder / "columns", out)
    for location in folder / "columns", out:
        full, bare = sorted(shardkit.open(location), key=lambda sample: sample.row)
        assert expected.items() <= full.columns.items() and set(bare.columns.values()) == {None}
        [batch] = shardkit.open(location).batches(1, skip_missing=True)
        assert np.array_equal(batch["pair"][0], pixels(1, 8, 16, 3))
        assert np.array_equal(batch["mask"][0], pixels(0, 8, 12) // 100)
    assert contents(folder / "float") == [("0.jpg", 50.89), ("1.png", 3)]
    assert contents(folder / "multilabel") == [("0.jpg", [0, 1]), ("1.png", [1])]
    assert all(shardkit.verify(one, quiet=True).ok for one in folder.iterdir())


def test_version_1_takes_columns_by_relabelling(folder, tmp_path, out):
    scores = lay(tmp_path, {"scores.csv": "path,score\n1.jpg,0.5\n"}) / "scores.csv"
    write(shutil.copytree(folder / "mask", out), out, relabel=scores, keep_columns="score", overwrite=True)
    assert {sample.path: sample.columns["score"] for sample in shardkit.open(out)} == {"0.jpg": None, "1.jpg": 0.5}
    assert [sample.mask for sample in shardkit.open(out)] == [sample.mask for sample in shardkit.open(folder / "mask")]
