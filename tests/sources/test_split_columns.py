"""A column that names each row's split reaches the blocks, and is never the label."""

import json

import pytest

from helpers import contents, lay, read, write
from shardkit.errors import ManifestError
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import Parsing
from shardkit.sources.readers.folders import lists_among, mask_pairs
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions

RECORDS = [{"image": "1.jpg", "text": "a", "is_valid": False}, {"image": "2.jpg", "text": "b", "is_valid": True}]
MMOCR = [
    {"img_path": "1.jpg", "instances": [{"text": "a"}], "set": "train"},
    {"img_path": "2.jpg", "instances": [{"text": "b"}], "set": "valid"},
]


def labels_and_splits(file, **options):
    blocks = ManifestReader(Manifest(file, Parsing(**options), None), LabelOptions())
    return [row for block in blocks for row in zip(block.labels, block.cells["split"], strict=True)]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path,text,Split\n1.jpg,a, train\n2.jpg,b,valid\n", {}),
        ('"subset","file","word"\n"train","1.jpg","a"\n"valid","2.jpg","b"\n', {}),
        ("1.jpg\ta\ttrain\n2.jpg\tb\tvalid\n", {}),
        ("1.jpg,train,a\n2.jpg,valid,b\n", {}),
        ("1.jpg,a,train\n2.jpg,b,valid\n", {"dialect": "comma", "split_column": 3}),
        ("name,label,is_valid\n1.jpg,a,False\n2.jpg,b,True\n", {}),
        ("path,text,one,two\n1.jpg,a,test,train\n2.jpg,b,test,valid\n", {"split_column": "two"}),
        ("1.jpg a train\n2.jpg b valid\n", {}),
        ("image set text\n1.jpg train a\n2.jpg valid b\n", {}),
        (json.dumps(RECORDS), {}),
        ("\n".join(map(json.dumps, RECORDS)), {}),
        ("\n\n".join(map(json.dumps, RECORDS)), {}),
        (json.dumps({"data_list": MMOCR}), {}),
    ],
)
def test_the_split_column_is_found(tmp_path, text, options):
    assert labels_and_splits(lay(tmp_path, {"m.txt": text}) / "m.txt", **options) == [("a", "train"), ("b", "valid")]


def test_the_split_column_of_parquet(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "m.parquet")
    assert labels_and_splits(tmp_path / "m.parquet") == [("a", "train"), ("b", "valid")]


@pytest.mark.parametrize(
    "text",
    [
        "path,text,split\n1.jpg,a,0\n2.jpg,b\noops\n",
        '{"path": "1.jpg", "text": "a", "split": 0}\n{"path": "2.jpg", "text": "b"}\n{"split": "val"}\n',
    ],
)
def test_a_missing_split_is_empty(tmp_path, text):
    assert [split for _, split in labels_and_splits(lay(tmp_path, {"m": text}) / "m")] == ["0", "", ""]


@pytest.mark.parametrize("text", ["1.jpg,train\n", "path,label,writer\n1.jpg,train,ada\n"])
def test_train_is_a_label_where_no_other_column_is(parse, text):
    assert parse(text) == [("1.jpg", "train")]


def test_two_split_columns_are_refused(parse):
    with pytest.raises(ManifestError, match=r"'one', 'two'.*--split-column"):
        parse("path,text,one,two\n1.jpg,a,test,train\n")


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ("JPEGImages/ SegmentationClass/ notes.txt", [("JPEGImages/", "SegmentationClass/")]),
        ("test_images/ train_images/ train_masks/", [("train_images/", "train_masks/")]),
        ("train/ trainannot/ val/ valannot/", [("train/", "trainannot/"), ("val/", "valannot/")]),
        ("annotations_prepped_val/ images_prepped_val/", [("images_prepped_val/", "annotations_prepped_val/")]),
        ("face/ face_mask/ train/ val/", []),
    ],
)
def test_folders_of_masks_are_paired_by_name(names, pairs):
    assert mask_pairs(names.split()) == pairs


def test_the_names_that_could_be_lists():
    assert lists_among(["README.txt", "a.gt.txt", "val.csv", "._val.csv", "val/"]) == ["val.csv"]


def test_a_dataset_inside_a_folder_is_no_part_of_it(tmp_path):
    lay(tmp_path, {"cat/1.jpg": None, "dog/1.jpg": None, "train/__shardkit__/x.json": "", "train/train-00000.tar": ""})
    assert read(tmp_path) == [("cat/1.jpg", "cat"), ("dog/1.jpg", "dog")]


@pytest.mark.parametrize(
    ("record", "saved"),
    [
        ({"text": "a"}, json.dumps),
        ({"text": "a"}, lambda records: "\n".join(map(json.dumps, records))),
        ({"instances": [{"text": "a"}]}, lambda records: json.dumps({"data_list": records})),
    ],
)
def test_a_split_that_only_late_records_name(tmp_path, record, saved):
    records = [{"img_path": "1.jpg"} | record] * 300 + [{"img_path": "2.jpg", "split": "val"} | record]
    file = lay(tmp_path, {"1.jpg": None, "2.jpg": None, "m": saved(records), "none": saved(records[:-1])}) / "m"
    with pytest.raises(ManifestError, match=r"--split-column split .* --ignore-splits"):
        read(file)
    write(file, tmp_path / "apart", split_column="split", only_split="val")
    assert contents(tmp_path / "apart", "val") == [("2.jpg", "a")]
    write(file, tmp_path / "together", ignore_splits=True)
    assert contents(tmp_path / "together", "train")[-1] == ("2.jpg", "a")
    with pytest.raises(ManifestError, match="no record with the key 'split'"):
        read(tmp_path / "none", split_column="split")
