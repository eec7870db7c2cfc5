"""`shardkit index`: offsets for other tools, and shards that others wrote."""

import gzip
import json
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

import shardkit
from helpers import A_JPEG, GOOD_IMAGES, cli, contents, encoded, lay, pixels, rejects, script, tree, write
from shardkit.errors import DatasetError, OutputError, TooManyRejects


def tfrecord(tf, file, samples, **options):
    file.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(file), **options) as writer:
        for sample in samples:
            example = tf.train.Example()
            for key, value in sample.items():
                kind = {bytes: "bytes_list", int: "int64_list", list: "int64_list", float: "float_list"}[type(value)]
                getattr(example.features.feature[key], kind).value.extend(value if type(value) is list else [value])
            writer.write(example.SerializeToString())
    return file.parent


def tar(file, samples):
    file.parent.mkdir(exist_ok=True)
    with webdataset.TarWriter(str(file), encoder=False) as writer:
        for sample in samples:
            writer.write(sample)
    return file.parent


@pytest.mark.slow
def test_the_tfrecord_package_reads_by_our_offsets(corpus, out):
    write(corpus.manifest, out, shard_size=200)
    before = tree(out)
    assert cli("index", out).returncode == 0
    assert before.items() <= tree(out).items() and all("/" in name for name in tree(out).keys() - before.keys())
    # Its protobuf classes clash with TensorFlow's.
    program = """
import pathlib, sys, tfrecord
for shard in pathlib.Path(sys.argv[1]).glob("*.tfrecord"):
    for part in range(2):
        offsets = f"{shard.parent}/__shardkit__/{shard.stem}.idx"
        for one in tfrecord.tfrecord_loader(str(shard), offsets, shard=(part, 2)):
            print(one["image/filename"].decode())
"""
    assert sorted(script(out.parent, program, out).stdout.split()) == sorted(path for path, _ in corpus.rows)
    write(corpus.manifest, out, seed=1, overwrite=True)
    assert not list(out.rglob("*.idx"))


@pytest.mark.parametrize("options", [{}, {"labels": "class-names"}, {"store": "raw"}])
def test_tar_offsets_are_those_that_tarfile_finds(corpus, out, options):
    write(corpus.manifest, out, format="webdataset", **options)
    shardkit.index(out)
    with tarfile.open(out / "train-00000.tar") as archive:
        members = [f"{one.name[11:]} {one.offset_data} {one.size} {one.name}" for one in archive]
    lines = [" ".join(pair) for pair in zip(members[::2], members[1::2], strict=True)]
    assert (out / "__shardkit__/train-00000.idx").read_text().splitlines() == ["v1.2 300", *lines]


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_tfrecords_are_adopted_unchanged(tf, corpus, tmp_path, out, compression):
    def samples(rows):
        for row in rows:
            path, label = (text.encode() for text in corpus.rows[row])
            yield {
                "image/encoded": corpus.image(row),
                "text/string": label,
                "image/filename": path,
                "ids": [1, 300],
                "x": 0.5,
            }

    for name, rows in (
        ("train-00000-of-00002", range(100)),
        ("train-00001-of-00002", range(100, 250)),
        ("val.tfrecord", range(250, 300)),
        ("train-empty.tfrecord", ()),
    ):
        tfrecord(tf, out / name, samples(rows), options=compression)
    before = tree(out)
    assert "250 samples as 'train', 50 samples as 'val'" in cli("index", out, "--workers", 2).stdout
    assert contents(out) + contents(out, "val") == corpus.rows
    assert [sample.image for sample in shardkit.open(out, "val")] == list(map(corpus.image, range(250, 300)))
    assert shardkit.verify(out, quiet=True).ok and shardkit.info(out).count == 300
    assert sum(len(batch["label"]) for batch in shardkit.open(out).batches(64, size=(32, 100))) == 250
    for options in {"overwrite": True}, {"append": True}:
        with pytest.raises(OutputError, match="others wrote"):
            write(corpus.manifest, out, **options)
    write(out, tmp_path / "ours", format="webdataset")
    assert contents(tmp_path / "ours") == corpus.rows[:250]
    assert before.items() <= tree(out).items()


@pytest.mark.slow
def test_tars_with_odd_images_and_bad_samples(out, place):
    colour = np.full((32, 64, 3), (200, 40, 90), np.uint8)
    files = {
        "jpg": encoded(Image.fromarray(colour).convert("CMYK")),
        "png": encoded(colour, "PNG"),
        "webp": encoded(colour, "WEBP", lossless=True),
    }
    samples = [
        {"__key__": f"v1.2/é {at}", name: data, "cls": b"%d" % at} for at, (name, data) in enumerate(files.items())
    ]
    bucket = place(
        "s3", tree(tar(out / "a.tar", [*samples, {"__key__": "cut", "png": files["png"][:60], "cls": b"1"}]))
    )
    shardkit.index(out)
    assert contents(out) == [(f"v1.2/é {at}", at) for at in range(3)]
    assert [(one["path"], one["reason"]) for one in rejects(out)] == [("cut", "truncated")]
    assert np.abs(next(iter(shardkit.open(out).batches(3)))["image"].astype(int) - colour).max() <= 3
    shardkit.index(bucket.url, storage_options=bucket.options)
    assert contents(bucket.url, storage_options=bucket.options) == contents(out)


def test_palette_masks_are_adopted(tf, out):
    mask = Image.fromarray(indices := pixels(1) // 100)
    mask.putpalette(bytes(range(9)))
    shardkit.index(tfrecord(tf, out / "a.record", [{"image": encoded(pixels(0)), "mask": encoded(mask, "PNG")}]))
    assert np.array_equal(next(iter(shardkit.open(out).batches(1)))["mask"][0], indices)


def test_options_name_unusual_keys(tf, out):
    tfrecord(tf, out / "a.tfrecord", [{"pic": encoded(pixels(0)), "word": b"gate", "ids": [1, 2]}])
    with pytest.raises(DatasetError, match=r"'ids', 'pic', 'word'.*--image-key"):
        shardkit.index(out)
    with pytest.raises(DatasetError, match="holds '1 2', which is no single text or class"):
        shardkit.index(out, image_key="pic", label_key="ids")
    with pytest.raises(TooManyRejects, match="not an image"):
        shardkit.index(out, image_key="word", label_key="word")
    shardkit.index(out, image_key="pic", label_key="word")
    assert contents(out) == [("a.tfrecord#0", "gate")]


def test_damaged_shards_are_never_adopted(written, tmp_path):
    shard = min(written.glob("train-*"))
    data, offsets = shard.read_bytes(), np.load(written / "__shardkit__" / f"{shard.name}.npy")["offset"].tolist()
    cases = [
        data[: offsets[5] + 700],
        data[: offsets[5] + 1] + b"?" + data[offsets[5] + 2 :],
        gzip.compress(data)[:-900],
    ]
    for case in cases + [data[: offsets[5]]] * (shard.suffix == ".tar"):
        with pytest.raises(DatasetError, match=rf"{shard.name}, record [045]:"):
            shardkit.index(lay(tmp_path, {shard.name: case}))
        assert not (tmp_path / "shardkit.json").exists()


def test_adopting_again_keeps_what_was_adopted(tf, out):
    for name, word in ("train.rec", b"z"), ("b.rec", b"a"):
        tfrecord(tf, out / name, [{"image": encoded(pixels(0)), "word": word}], options="GZIP")
    shardkit.index(out, shards="train*", label_key="word")
    assert shardkit.index(out, shards="b*", split="val").splits == {"val": 1, "train": 1}
    assert shardkit.open(out).alphabet.characters == "za"
    (out / "b.rec").write_bytes((out / "train.rec").read_bytes())
    assert [one.file for one in shardkit.verify(out, quiet=True).problems] == [str(out / "b.rec")]


def test_the_class_minus_one_is_no_label(tf, out):
    shardkit.index(
        tfrecord(tf, out / "testA.record", [{"image": encoded(pixels(0)), "label": n} for n in (3, -1, 300)])
    )
    assert [label for _, label in contents(out, "test")] == [3, 300]


def test_members_that_are_apart_are_no_half_samples(out):
    samples = [
        {"__key__": key, name: data}
        for name, data in (("png", encoded(pixels(0), "PNG")), ("txt", b"x"))
        for key in "ab"
    ]
    with pytest.raises(DatasetError, match="which key holds the label"):
        shardkit.index(tar(out / "a.tar", samples))


def test_public_shards(real, tmp_path):
    folders = {
        name: shutil.copytree(real / name, tmp_path / name)
        for name in ("mjsynth_weinman", "shards_tfrecord", "shards_webdataset")
    }
    for folder in folders.values():
        folder.chmod(0o755)
    assert shardkit.index(folders["mjsynth_weinman"]).splits == {"val": 803}
    write(real / "mjsynth_weinman/derived/annotation_val.txt", tmp_path / "ours")
    theirs, ours = (
        {(one.image, one.label) for one in shardkit.open(place)}
        for place in (folders["mjsynth_weinman"], tmp_path / "ours")
    )
    assert len(ours) == 200 and ours < theirs
    for name in "shards_tfrecord", "shards_webdataset":
        with pytest.raises(DatasetError, match="which key holds the image"):
            shardkit.index(folders[name])
    shardkit.index(folders["shards_webdataset"], shards="*.tgz")
    expected = list(webdataset.WebDataset(str(real / "shards_webdataset/sample.tgz"), shardshuffle=False))
    data = shardkit.open(folders["shards_webdataset"])
    assert [(one.image, one.label) for one in data] == [(one["png"], int(one["cls"])) for one in expected]
    assert len(next(iter(data.batches(90, size=(28, 28))))["image"]) == 90


def test_gzipped_tfrecords_are_detected(write_images, tmp_path, out):
    write_images(GOOD_IMAGES)
    lay(tmp_path, {"theirs/a.tfrecord": gzip.compress((out / "train-00000.tfrecord").read_bytes())})
    assert cli("index", tmp_path / "theirs").returncode == 0
    assert sorted(contents(tmp_path / "theirs")) == contents(out)
    assert shardkit.open(tmp_path / "theirs").shards.shards[0].origin == "gzip"


def test_adopted_classes_are_not_tidied_as_a_lists_are(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as shard:
        for key, name in enumerate(["cat", " dog\n", "2.0", "2", "cat\u3000", " ", "-1"]):
            shard.write({"__key__": str(key), "jpg": A_JPEG, "cls": name.encode()})
    assert shardkit.index(tmp_path, max_bad=2, quiet=True).rejected == 2
    assert shardkit.open(tmp_path).classes == ["2", "2.0", "cat", "cat\u3000", "dog"]


def columns_of(location):
    return [sample.columns for sample in shardkit.open(location)]


def test_further_features_are_adopted_as_columns(tf, out, tmp_path):
    image, pair = encoded(pixels(0)), encoded(pixels(1), "PNG")
    usual = {"image/encoded": image, "image/height": 32, "target": 0.5}
    samples = [
        usual | {"id": -(2**63), "writer": b"007", "box": [1], "image/lens": 0.1, "pair": pair},
        usual | {"id": 2**62 + 1, "writer": b"12", "box": [3, 4]},
    ]
    tfrecord(tf, out / "a.tfrecord", samples)
    options = {"label_key": "target", "labels": "float", "quiet": True}
    with pytest.raises(DatasetError, match="keep it as pair:image"):
        shardkit.index(out, keep_columns="all", **options)
    with pytest.raises(DatasetError, match="has the key 'author'"):
        shardkit.index(out, keep_columns="author", **options)
    assert "box (ints)" in str(shardkit.index(out, keep_columns="all,pair:image", **options))
    expected = [
        {"id": -(2**63), "writer": "007", "box": [1], "image/lens": float(np.float32(0.1)), "pair": pair},
        {"id": 2**62 + 1, "writer": "12", "box": [3, 4], "image/lens": None, "pair": None},
    ]
    assert columns_of(out) == expected and shardkit.open(out)[0].label == 0.5
    shardkit.index(out, quiet=True)
    write(out, tmp_path / "ours")
    assert columns_of(out) == columns_of(tmp_path / "ours") == expected


def test_the_keys_of_json_members_are_adopted_as_columns_or_as_the_label(out):
    inside = [{"caption": "a cat", "score": 1, "kind": "x", "size": "7"}, {"caption": "b", "score": 0.5, "kind": "y"}]
    inside.append({"caption": "c", "score": "high"})
    samples = [
        {"__key__": f"k{at}", "jpg": A_JPEG, "json": json.dumps(own).encode(), "page.txt": b"3\n"}
        for at, own in enumerate(inside)
    ]
    tar(out / "a.tar", samples)
    shardkit.index(out, label_key="caption", keep_columns="all,score:float,kind:class", quiet=True)
    assert contents(out) == [("k0", "a cat"), ("k1", "b")]
    assert columns_of(out) == [
        {"page.txt": 3, "score": 1.0, "kind": "x", "size": "7"},
        {"page.txt": 3, "score": 0.5, "kind": "y", "size": None},
    ]
    assert "the column 'score' has 'high'" in rejects(out)[0]["detail"]
    assert shardkit.open(out).batches(2, shuffle=False, fields="kind").peek().tolist() == [0, 1]
    assert shardkit.verify(out, quiet=True).ok


def test_an_empty_json_member_is_no_column_and_a_damaged_one_is_a_reject(out):
    members = [b'{"a": 1}', b"{}", b'{"a": 2']
    samples = [{"__key__": f"k{at}", "jpg": A_JPEG, "txt": b"x", "json": own} for at, own in enumerate(members)]
    tar(out / "a.tar", samples)
    shardkit.index(out, keep_columns="all", quiet=True)
    assert columns_of(out) == [{"a": 1}, {"a": None}] and "damaged .json" in rejects(out)[0]["detail"]


def test_a_float_is_adopted_from_the_exact_text_beside_it(tf, out):
    usual = {"image/encoded": A_JPEG, "image/text": b"a"}
    tfrecord(tf, out / "a.tfrecord", [usual | {"x": 0.6431, "x/text": b"0.6431", "y": 0.5, "y/text": b"half"}])
    shardkit.index(out, keep_columns="all", quiet=True)
    assert columns_of(out) == [{"x": 0.6431, "y": 0.5}]


def test_the_offsets_of_a_tar_with_columns(tmp_path, out):
    files = {"0.png": None, "1.png": None, "m.csv": "file,age,pair,note\n0.png,3,1.png,é\n1.png,4.5,,\n"}
    write(lay(tmp_path, files) / "m.csv", out, format="webdataset", labels="float", keep_columns="note,pair:image")
    shardkit.index(out)
    with tarfile.open(out / "train-00000.tar") as archive:
        members = [f"{one.name[11:]} {one.offset_data} {one.size} {one.name}" for one in archive]
    assert [member.split()[0] for member in members[:4]] == ["png", "label.json", "pair.png", "json"]
    assert (out / "__shardkit__/train-00000.idx").read_text().splitlines()[1:] == [
        " ".join(members[:4]),
        " ".join(members[4:]),
    ]
