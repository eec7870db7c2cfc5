"""Inputs that have broken other tools, each with the right result."""

import gzip
import io
import os
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

import shardkit
from helpers import cli, contents, encoded, lay, pixels, rejects, write
from shardkit.errors import ManifestError, WorkerError
from shardkit.writing.workers import Pool

JPEG = encoded(pixels(0, 64, 256))
GOOD = {f"good/{number}.jpg": JPEG for number in range(6)}


@pytest.fixture
def put(tmp_path, out):
    """Writes images under a list; by default one that has them all."""

    def put(images, text=None, name="m.txt", **options):
        lay(tmp_path, images | {name: text or "".join(f"{path}\tx\n" for path in images)})
        return write(tmp_path / name, out, **options)

    return put


def test_01_02_a_truncated_jpeg_is_caught_with_its_path_and_line(put, out):
    report = put(GOOD | {"cut.jpg": JPEG[: len(JPEG) * 3 // 4]})
    assert [(one["path"], one["line"], one["reason"]) for one in rejects(out)] == [("cut.jpg", 7, "truncated")]
    assert "m.txt, line 7: 'cut.jpg'" in str(report)


def test_03_a_corrupt_image_leaves_no_shard_short_and_a_dead_worker_fails_the_run(put, out):
    report = put({"bad.jpg": JPEG[:300] + bytes(900)} | GOOD, shard_size=3, shuffle=False)
    assert (report.rows, report.written, report.rejected) == (7, 6, 1)
    assert [shard.count for shard in shardkit.open(out).shards.shards] == [3, 3]
    with Pool(2, None, []) as pool, pytest.raises(WorkerError, match="died"):
        pool.start()
        list(pool.run([(0, os._exit, (1,))]))


def test_04_empty_and_broken_files_have_their_own_reasons(put):
    assert put(GOOD | {"0.jpg": b"", "1.png": encoded(pixels(1), "PNG")[:70]}).reasons == {"empty": 1, "truncated": 1}


def test_05_06_any_format_gives_the_same_channels_everywhere(put, out, tf):
    colour = np.full((32, 64, 3), (200, 40, 90), np.uint8)
    cmyk = encoded(Image.fromarray(colour).convert("CMYK"))
    put({"png.jpg": encoded(colour, "PNG"), "bmp.jpg": encoded(colour, "BMP"), "cmyk.jpg": cmyk}, shuffle=False)
    data = shardkit.open(out)
    assert [sample.format for sample in data] == ["png", "png", "jpeg"]
    stock = np.stack([tf.io.decode_image(sample.image) for sample in data])
    for images in stock, next(iter(data.batches(3)))["image"]:
        assert np.abs(images.astype(int) - colour).max() <= 3


def test_07_08_09_tar_keys_have_no_dots_are_unique_and_keep_members_together(put, out):
    put({f"{folder}/a.b.bin.png": None for folder in "uvwx"}, format="webdataset", shard_size=2)
    shards = sorted(map(str, out.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert sorted(sample["__key__"] for sample in samples) == [f"{row:010d}" for row in range(4)]
    assert all(sample["txt"] == b"x" and sample["png"] for sample in samples)
    with tarfile.open(shards[0]) as archive:
        names = archive.getnames()
    assert [name[:-4] for name in names[::2]] == [name[:-4] for name in names[1::2]]


def test_10_labels_too_long_for_ctc_can_be_left_out(put, out):
    put(GOOD, "good/0.jpg\tabcd\ngood/1.jpg\tabbd\n")
    assert [list(texts) for texts in shardkit.open(out).batches(2, time_steps=4, fields="text")] == [["abcd"]]


def test_11_18_chinese_paths_and_a_bom_in_any_locale(tmp_path, out):
    lay(tmp_path, {"图片/字.png": None, "gt.txt": '\ufeff图片\\字.png, "é"\r\n'})
    assert cli("write", tmp_path / "gt.txt", out, env=os.environ | {"LC_ALL": "C"}).returncode == 0
    assert contents(out) == [("图片\\字.png", "é")]


def test_12_a_charset_is_never_decoded_by_guess(put, tmp_path, out):
    lay(tmp_path, {"gb.txt": "blank\n军\n西".encode("gb18030"), "resaved.txt": "blank\n军\n西\n"})
    with pytest.raises(ManifestError, match=r"gb.txt, line 2.*--charset-encoding"):
        put(GOOD, "good/0.jpg 2 1\n", charset=tmp_path / "gb.txt")
    with pytest.raises(ManifestError, match=r"resaved\.txt"):
        put(GOOD, "good/0.jpg 2 1\n", charset=tmp_path / "resaved.txt", charset_encoding="gb18030")
    put(GOOD, "good/0.jpg 2 1\n", charset=tmp_path / "gb.txt", charset_encoding="gb18030")
    assert contents(out) == [("good/0.jpg", "西军")]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.jpg \nb.jpg  lead\n", ["", " lead"]),
        ("a.jpg,No. 5, Main St\nb.jpg,x\n", ["No. 5, Main St", "x"]),
        ("filename,words\na.jpg,1.50\nb.jpg,12\n", ["1.50", "12"]),
        ("a.jpg north gate\nb.jpg x\n", ["north gate", "x"]),
        ("1_Gate_7.jpg gate!\n2_Way_9.jpg way\n", ["gate!", "way"]),
    ],
    ids=["13 empty", "14 commas", "15 numbers", "16 spaces", "17 words"],
)
def test_13_to_17_labels_stay_as_typed(parse, text, labels):
    assert [label for _, label in parse(text, "annotation_train.txt")] == labels


def test_19_20_21_palette_masks_blank_lines_and_rotated_photos(put, out, tf):
    indices, exif = np.arange(32 * 64, dtype=np.uint8).reshape(32, 64) % 3, Image.Exif()
    mask, exif[0x0112] = Image.fromarray(indices), 8
    mask.putpalette([0, 0, 0, 128, 0, 0, 192, 128, 128])
    report = put({"a.jpg": encoded(pixels(0, 64, 32), exif=exif), "a.png": encoded(mask, "PNG")}, "a.jpg a.png\n\n")
    [sample] = shardkit.open(out)
    assert (report.rows, tf.io.decode_jpeg(sample.image).shape[:2]) == (1, (32, 64))
    assert np.array_equal(tf.io.decode_png(sample.mask)[..., 0], indices)
    assert np.array_equal(Image.open(io.BytesIO(sample.mask)), next(iter(shardkit.open(out).batches(1)))["mask"][0])


def test_22_gzipped_tfrecords_are_detected(put, tmp_path, out):
    put(GOOD)
    lay(tmp_path, {"theirs/a.tfrecord": gzip.compress((out / "train-00000.tfrecord").read_bytes())})
    assert cli("index", tmp_path / "theirs").returncode == 0
    assert sorted(contents(tmp_path / "theirs")) == contents(out)
    assert shardkit.open(tmp_path / "theirs").shards.shards[0].origin == "gzip"


def test_23_rows_merged_into_one_cell_are_flagged(parse):
    text = 'filename,words\n1.jpg,"open\n2.jpg,b\n3.jpg,12"\n'
    with pytest.raises(ManifestError, match=r"line 2.*look like other rows.*--dialect comma"):
        parse(text)
    assert [label for _, label in parse(text, dialect="comma")] == ['"open', "b", '12"']


def test_24_bars_are_unwrapped_in_coco_text_alone(put, out, parse):
    put({"train_words/1001.jpg": None}, "1001,|Main St,|\n", "train_words_gt.txt")
    assert contents(out) == [("1001.jpg", "Main St,")]
    assert parse("1001.jpg,|Main St|\n") == [("1001.jpg", "|Main St|")]
