"""Public files, against their model-labelled parses."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import shardkit
from helpers import contents, read, write
from shardkit.errors import Fault, ManifestError, TooManyRejects

CHARSET = "chinese_5990/char_std_5990.{}.txt"


def expected_rows(real, entry):
    return [tuple(json.loads(line)) for line in (real / entry["expected"]).read_text().splitlines()]


def test_every_list_parses_as_expected(real, tmp_path):
    entries = json.loads((real / "EXPECTED.json").read_text())
    needed = {
        "chinese_5990/data_test.txt": {"charset": real / CHARSET.format("extended6294.utf8")},
        "hf_metadata/metadata.csv": {"label_column": "vehicle_type"},
    }
    for number, entry in enumerate(entries):
        manifest, options, rows = (
            real / entry["manifest"],
            needed.get(entry["manifest"], {}),
            expected_rows(real, entry),
        )
        assert read(manifest, **options) == rows, manifest
        if entry["images_present"]:
            write(manifest, tmp_path / str(number), root=real / entry["image_root"], max_bad="100%", **options)
            stored = contents(tmp_path / str(number))
            assert len(stored) == entry["images_present"] and set(stored) <= set(rows), manifest
    assert len(entries) >= 19


def test_the_four_charsets(real):
    manifest = real / "chinese_5990/data_test.txt"
    right = read(manifest, charset=real / CHARSET.format("extended6294.utf8"))
    for copy, options, message in (
        ("ycg09.utf8", {}, None),
        ("gb18030", {"charset_encoding": "gb18030"}, "--charset-encoding gb18030"),
        ("no_blank.utf8", {"first_id": 1}, f"--first-id 1 if the first label is '{right[0][1]}'"),
    ):
        if message:
            with pytest.raises(ManifestError, match=message):
                read(manifest, charset=real / CHARSET.format(copy))
        found = read(manifest, charset=real / CHARSET.format(copy), **options)
        # The list uses four characters that only the extended copy has.
        assert [own[1] for own, row in zip(found, right, strict=True) if own != row] == [Fault.UNKNOWN_ID] * 4


def test_what_must_fail(real, out):
    with pytest.raises(TooManyRejects):
        write(real / "paddle_captcha_png_as_jpg/rec_gt_test.txt", out, root=real / "paddle_captcha_png_as_jpg/test")
    with pytest.raises(TooManyRejects, match=r"--root .*mmocr_toy/imgs/? they are found"):
        write(real / "mmocr_toy/labels.json", out)
    for name, message in ("mmocr_toy/gt_img_1.txt", "detection"), ("seg_lists/voc_test_no_masks.txt", "no label"):
        with pytest.raises(ManifestError, match=message):
            read(real / name)
    with pytest.raises(ManifestError, match="Leave out --lexicon"):
        read(real / "flming_crnn/mjsynth_annotation.txt", lexicon=real / "chinese_5990/caffe_ocr_lexicon.txt")


def test_lmdb_label_files_and_palette_masks(real, tmp_path):
    write(real / "mmocr_toy/imgs.lmdb", tmp_path / "lmdb")
    listed = {
        ((real / "mmocr_toy/imgs" / path).read_bytes(), label) for path, label in read(real / "mmocr_toy/labels.json")
    }
    assert {(sample.image, sample.label) for sample in shardkit.open(tmp_path / "lmdb")} == listed
    assert read(real / "uw3_sidecars") == sorted(read(real / "uw3_sidecars/test.files"))
    assert write(real / "seg_voc_palette", tmp_path / "voc").written == 3
    for sample in shardkit.open(tmp_path / "voc"):
        assert np.array_equal(Image.open(io.BytesIO(sample.mask)), Image.open(real / "seg_voc_palette" / sample.label))
