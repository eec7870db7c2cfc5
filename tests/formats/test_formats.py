"""Other tools read our bytes."""

import io
import json
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import shardkit
from helpers import cli, write
from shardkit.formats.framing import shard_format
from shardkit.images.common import JPEG, SHAPE
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.schema.text import TextField


def examples(tf, files):
    records = tf.data.TFRecordDataset([str(file) for file in sorted(files)])
    for record in records.as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        yield {name: list(getattr(value, value.WhichOneof("kind")).value) for name, value in features.items()}


@pytest.mark.slow
def test_stock_tensorflow_reads_every_sample(tf, corpus, out):
    write(corpus.manifest, out, shard_size=70)
    found = list(examples(tf, out.glob("*.tfrecord")))
    assert len(found) == 300
    for example, sample in zip(found, shardkit.open(out), strict=True):
        path, label = corpus.rows[sample.row]
        height, width, channels = tf.io.decode_image(corpus.image(sample.row)).shape
        assert example == {
            "image/encoded": [corpus.image(sample.row)],
            "image/format": [b"png" if path.endswith("png") else b"jpeg"],
            "image/height": [height],
            "image/width": [width],
            "image/channels": [channels],
            "image/filename": [path.encode()],
            "image/text": [label.encode()],
        }


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset_reads_every_sample_under_one_extension(corpus, out):
    import webdataset

    write(corpus.manifest, out, format="webdataset", shard_size=70)
    found = list(webdataset.WebDataset([str(file) for file in out.glob("*.tar")], shardshuffle=False))
    assert sorted((int(one["__key__"]), one["jpg"], one["txt"].decode()) for one in found) == [
        (row, corpus.image(row), label) for row, (_, label) in enumerate(corpus.rows)
    ]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_classes_and_raw_pixels_reach_other_readers(tf, corpus, tmp_path):
    import webdataset

    manifest = corpus.listing(tmp_path / "m.txt", [(corpus.rows[0][0], "dog"), (corpus.rows[1][0], "cat")])
    options = {
        "root": corpus.root,
        "labels": "class",
        "shuffle": False,
        "resize": (8, 9),
        "channels": 3,
        "store": "raw",
    }
    write(manifest, tmp_path / "a", **options)
    write(manifest, tmp_path / "b", format="webdataset", **options)
    expected = [shardkit.preprocess(corpus.image(row), (8, 9), 3) for row in (0, 1)]
    assert [
        (one["image/class/label"], one["image/class/text"], one["image/format"], one["image/encoded"])
        for one in examples(tf, tmp_path.glob("a/*.tfrecord"))
    ] == [([1], [b"dog"], [b"raw"], [expected[0].tobytes()]), ([0], [b"cat"], [b"raw"], [expected[1].tobytes()])]
    decoded = list(webdataset.WebDataset(str(tmp_path / "b/train-00000.tar"), shardshuffle=False).decode())
    assert [one["cls"] for one in decoded] == [1, 0]
    np.testing.assert_array_equal([one["npy"] for one in decoded], expected)


SIZES = st.one_of(st.integers(0, 600), st.sampled_from([16383, 16384, 2**21]))


def framed(format, row, path, label, image, side=1):
    """One sample's record, and where its image starts."""
    block = Block.of([path], [label], [1])
    block.files["image"], block.numbers["row"] = [image], np.array([row])
    block.numbers["image_length"] = np.array([len(image)])
    block.set_shapes(np.array([(JPEG, side, side, 1)], SHAPE))
    [record] = shard_format(format).frame(block, Schema([TextField()]), "jpg")
    return record, block.numbers["image_offset"][0]


@pytest.mark.slow
@settings(max_examples=60)
@given(SIZES, SIZES, SIZES, st.integers(1, 10**6))
def test_records_parse_as_protobuf_at_every_varint_edge(tf, tmp_path_factory, image, path, label, side):
    record, start = framed("tfrecord", 0, "p" * path, "l" * label, b"i" * image, side)
    file = tmp_path_factory.getbasetemp() / "record"
    file.write_bytes(record)
    [example] = examples(tf, [file])
    assert example["image/encoded"] == [b"i" * image] == [record[start : start + image]]
    assert (example["image/filename"], example["image/text"]) == ([b"p" * path], [b"l" * label])
    assert example["image/height"] == [side]


@given(st.integers(0, 10**10 - 1), SIZES, SIZES)
def test_tar_members_are_what_tarfile_writes(row, image, label):
    record, start = framed("webdataset", row, "", "l" * label, b"i" * image)
    with tarfile.open(fileobj=io.BytesIO(record + shard_format("webdataset").FOOTER)) as archive:
        members = [(one.name, one.mode, one.mtime, archive.extractfile(one).read()) for one in archive]
    assert members == [(f"{row:010d}.jpg", 0o444, 0, b"i" * image), (f"{row:010d}.txt", 0o444, 0, b"l" * label)]
    assert start == 512
    assert len(record) == 1024 + -(-image // 512) * 512 + -(-label // 512) * 512


def test_numpy_maps_a_sidecar(written, corpus):
    shard = json.loads((written / "shardkit.json").read_text())["splits"]["train"]["shards"][1]
    columns = np.load(written / "__shardkit__" / f"{shard['name']}.npy", mmap_mode="r")
    start = int(columns["offset"][5] + columns["image_offset"][5])
    stored = (written / shard["name"]).read_bytes()[start : start + columns["image_length"][5]]
    assert stored == corpus.image(columns["row"][5])
    assert bytes(columns["labels"]).decode() == "".join(corpus.rows[row][1] for row in columns["row"])


def test_real_mjsynth_matches_its_published_tfrecord(tf, real, out):
    assert cli("write", real / "mjsynth_weinman/derived/annotation_val.txt", out).returncode == 0
    theirs = list(examples(tf, [real / "mjsynth_weinman/val-words-000.tfrecord"]))[:200]
    ours = list(examples(tf, out.glob("*.tfrecord")))
    assert sorted((one["image/encoded"], one["image/text"]) for one in ours) == sorted(
        (one["image/encoded"], one["text/string"]) for one in theirs
    )


def test_tar_keys_have_no_dots_are_unique_and_keep_members_together(write_images, out):
    import webdataset

    write_images({f"{folder}/a.b.bin.png": None for folder in "uvwx"}, format="webdataset", shard_size=2)
    shards = sorted(map(str, out.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert sorted(sample["__key__"] for sample in samples) == [f"{row:010d}" for row in range(4)]
    assert all(sample["txt"] == b"x" and sample["png"] for sample in samples)
    with tarfile.open(shards[0]) as archive:
        names = archive.getnames()
    assert [name[:-4] for name in names[::2]] == [name[:-4] for name in names[1::2]]
