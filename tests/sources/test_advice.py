"""Each refusal names an option that gives the right samples, or else names its cause and no option."""

import io
import json
import re
import shlex
import tarfile

import lmdb
import numpy as np
import pytest

import shardkit
from helpers import A_JPEG, contents, lay, pixels
from shardkit.cli import main

IMAGES = {"1.jpg": A_JPEG, "2.jpg": A_JPEG + b"\0"}
MASK = np.zeros((64, 256), np.uint8)
PHOTOS = {"photos/1.png": pixels(1, 64, 256), "photos/2.png": pixels(2, 64, 256)}
CLASSES = {"cat/1.jpg": None, "dog/2.jpg": None}
CHARSET = {"c.txt": "blank\na\nb\n"}
VALUE = r"""(?: (?:'[^']+'|(?:[^\s,;.]|[.,](?=\w))+))?"""
# What a message leaves to the user.
FILLED_IN = {"--lexicon FILE": "--lexicon l.txt", "--charset FILE": "--charset c.txt"}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Lays out a list, or else a folder, and writes it. Returns the message of a refusal."""
    monkeypatch.chdir(tmp_path)

    def run(source, files, options):
        if isinstance(source, dict):
            lay(tmp_path / "in", source)
        lay(tmp_path, files if isinstance(source, dict) else IMAGES | {"m.txt": source} | files)
        name = "in" if isinstance(source, dict) else "m.txt"
        code = main(["write", name, "out", "--workers", "1", "--quiet", *shlex.split(options)])
        return capsys.readouterr().err if code else None

    return run


def stored():
    """Return the labels of the split train, with a class by its name."""
    classes = shardkit.open("out", "train").classes
    return [classes[label] if classes else label for _, label in contents("out", "train")]


# The source, other files, the options given, which of the message's options to add, and the labels then stored.
ADDED = [
    ("1.jpg 7\n2.jpg 1\n", {}, "", 0, ["7", "1"]),
    ("1.jpg 7\n2.jpg 1\n", {}, "", 1, [7, 1]),
    ("1.jpg 0\n2.jpg 1\n", {"l.txt": "no\nyes\n"}, "", 3, ["no", "yes"]),
    ("1.jpg 50.89\n2.jpg 1\n", {}, "", 2, [50.89, 1]),
    ("1.jpg 1 2\n2.jpg 2 2\n", {}, "", 2, [[1, 2], [2, 2]]),
    ("file,moss,fern\n1.jpg,1,0\n2.jpg,0,1\n", {}, "", 1, ["moss", "fern"]),
    ("file,a,b,c\n1.jpg,1,2,x\n", {}, "--labels floats", 0, [[1, 2]]),
    (lines({"file": "1.jpg", "curve": [0.5, 1]}), {}, "", 1, [[0.5, 1]]),
    ("1.jpg 1 2\n2.jpg 2 2\n", CHARSET, "", 4, ["ab", "bb"]),
    ("1.jpg 1 2\n2.jpg 2 2\n", {}, "", 5, ["12", "22"]),
    ("1.jpg 1 0\n", {"c.txt": "a\nb\n"}, "--charset c.txt", 0, ["ba"]),
    ("1.jpg 1 2\n", {"c.txt": "a\nb\n"}, "--charset c.txt", 1, ["ab"]),
    ("1.jpg 1 2\n", {"c.txt": "blank\n2\n1\n \n"}, "--charset c.txt", 0, ["21"]),
    ("1.jpg 1\n2.jpg 2\n", {"l.txt": "no\nyes\n"}, "--lexicon l.txt", 0, ["no", "yes"]),
    ("1.jpg 军\n", {"c.txt": "军\n西".encode("gb18030")}, "--charset c.txt", 0, ["军"]),
    ("1.jpg 中文\n".encode("gb18030"), {}, "", 0, ["中文"]),
    ("1.jpg\tn o <space> 7\n2.jpg\tg o\n", {}, "", 0, ["no 7", "go"]),
    ("1.jpg\tn o <space> 7\n2.jpg\tg o\n", {}, "", 1, ["n o <space> 7", "g o"]),
    ("1.jpg n o {space} 7\n2.jpg g o {space} u p\n", {}, "", 0, ["no 7", "go up"]),
    ("1.jpg |g|a|t|e|\n2.jpg |w|a|y|s|\n", {}, "", 2, ["gate", "ways"]),
    ("1.jpg |g|a|t|e|\n2.jpg |u|p|\n", {}, "", 2, ["gate", "up"]),
    ("file;text\n1.jpg;|n|o| |7|\n", {}, "", 0, ["no 7"]),
    ("1.jpg a b <space> a\n", {"c.txt": "<ctc> 0\na 1\nb 2\n<space> 3\n"}, "--charset c.txt", 0, ["ab a"]),
    ("filename,writer,score\n1.jpg,ada,0.9\n", {}, "", 0, ["ada"]),
    ("filename,score\n1.jpg,0.9\n", {}, "", 0, [0.9]),
    ("filename,set\n1.jpg,train\n", {}, "", 0, [""]),
    ("filename,width\n1.jpg,256\n", {}, "", 1, [""]),
    ("1.jpg,a,0.9\n2.jpg,b,0.8\n", {}, "", 0, ["a", "b"]),
    ("1.jpg,a, b\n2.jpg,c, d\n", {}, "", 1, ["a, b", "c, d"]),
    ("image writer label\n1.jpg ada north gate\n", {}, "", 0, ["north gate"]),
    ("Images with labels\n1.jpg north gate\n", {}, "", 1, ["north gate"]),
    ("1.jpg,Latin,a,train\n2.jpg,Arabic,b,train\n", {}, "", 0, ["Latin", "Arabic"]),
    ("first image,second,text\n1.jpg,2.jpg,a\n", {}, "", 0, ["a"]),
    ("file,text,one,two\n1.jpg,a,train,test\n", {}, "", 0, ["a"]),
    ('1.jpg,"0,00"\n2.jpg,a,b\n1.jpg,"0,00"\n', {}, "", 1, ['"0,00"', "a,b", '"0,00"']),
    ('1.jpg\t"0,00"\n2.jpg\ta\n', {}, "", 0, ["0,00", "a"]),
    ('file,text\n1.jpg,"a\n2.jpg,b"\n', {}, "", 0, ['"a', 'b"']),
    ('file,text,note\n1.jpg,a,"x\n2.jpg,b,y"\n', {}, "", 0, ["a", "b"]),
    ('file,text\nq1,"a\nq2,b"\n', {"q1": A_JPEG, "q2": A_JPEG}, "", 0, ['"a', 'b"']),
    ("file,x,y,w,h,text\n1.jpg,1,2,3,4,a\n2.jpg,5,6,7,8,b\n", {}, "", 0, ["a", "b"]),
    ("1.jpg,1,2,3,4,a\n2.jpg,5,6,7,8,b\n", {}, "", 0, ["a", "b"]),
    ("1.jpg 1 2 3 4 north gate\n2.jpg 5 6 7 8 b\n", {}, "", 0, ["north gate", "b"]),
    (lines({"file": "1.jpg", "bbox": [1, 2, 3, 4], "text": "a"}), {}, "", 0, ["a"]),
    ('1.jpg\t{"total": 3}\n', {}, "", 0, ['{"total": 3}']),
    ("1.jpg a.png\n", {}, "", 0, ["a.png"]),
    ("masks/1.png\t1.jpg\n", {"masks/1.png": MASK}, "", 0, ["masks/1.png"]),
    ("1.jpg\n", {}, "", 0, [""]),
    ("file,class\n1.jpg,Cat\n2.jpg,cat\n", {}, "", 0, ["Cat", "cat"]),
    ("file,class\n1.jpg,3\n2.jpg,-1\n", {}, "", 0, ["3", "-1"]),
    ('{"1.jpg": "a"}', {"images/1.jpg": None}, "", 0, ["a"]),
    ("1_a_0.jpg 0\n", {"1_a_0.jpg": None, "l.txt": "b\n"}, "--lexicon l.txt", 1, ["b"]),
    ({"1.jpg": None}, {}, "", 0, [""]),
    ({"cat/a/1.jpg": None, "dog/a/2.jpg": None}, {}, "", 0, ["cat", "dog"]),
    ({"a/1.png": None, "a/1_mask.png": MASK, "b/2.png": None}, {}, "", 0, ["a", "a", "b"]),
    (PHOTOS | {"lines/1.png": MASK, "lines/2.png": MASK}, {}, "", 0, ["lines/1.png", "lines/2.png"]),
    (PHOTOS | {"lines/1.png": MASK, "lines/2.png": MASK}, {}, "", 1, ["lines", "lines", "photos", "photos"]),
    ({"ab/1.jpg": None, "ba/2.jpg": None}, CHARSET, "--charset c.txt", 1, ["ab", "ba"]),
]


@pytest.mark.parametrize(("source", "files", "given", "choice", "labels"), ADDED, ids=range(len(ADDED)))
def test_the_option_that_a_refusal_names_works(run, source, files, given, choice, labels):
    message = run(source, files, given)
    assert message
    option = re.findall(rf"--[a-z-]+{VALUE}(?: --[a-z-]+{VALUE})?", message)[choice]
    for placeholder, value in FILLED_IN.items():
        option = option.replace(placeholder, value)
    assert run(source, files, f"{given} {option}") is None, message
    assert stored() == labels


# The source, other files, the options given, and the labels once the message's option is left out.
LEFT_OUT = [
    ("1.jpg a\n", {}, {"--dialect": "space", "--path-column": "1"}, ["a"]),
    ("1.jpg a\n2.jpg b c\n", {}, {"--label-column": "2"}, ["a", "b c"]),
    ('{"1.jpg": "a"}', {}, {"--split-column": "split"}, ["a"]),
    ("1.jpg 1\n", {"l.txt": "a\nb\n"}, {"--labels": "class", "--lexicon": "l.txt"}, [1]),
    ("1.jpg 1.png\n", {"1.png": MASK}, {"--labels": "mask", "--label-separator": "'|'"}, ["1.png"]),
    ("1.jpg a\n", {}, {"--labels": "none", "--strip-labels": ""}, [""]),
    ("1.jpg 1 2\n", CHARSET, {"--charset": "c.txt", "--first-id": "1"}, ["ab"]),
    ("1.jpg 1 2\n", {"c.txt": '{"a": 1, "b": 2}'}, {"--charset": "c.txt", "--first-id": "0"}, ["ab"]),
    (CLASSES, {}, {"--label-column": "2"}, ["cat", "dog"]),
    (CLASSES, {}, {"--drop-prefix": "/data"}, ["cat", "dog"]),
    (CLASSES, {}, {"--encoding": "cp1252"}, ["cat", "dog"]),
    (CLASSES, CHARSET, {"--charset": "c.txt"}, ["cat", "dog"]),
]


@pytest.mark.parametrize(("source", "files", "given", "labels"), LEFT_OUT, ids=range(len(LEFT_OUT)))
def test_an_option_that_would_be_ignored_is_refused(run, source, files, given, labels):
    message = run(source, files, " ".join(map(" ".join, given.items())))
    assert re.search("Leave (it )?out", message)
    unwanted = re.search("--[a-z-]+", message)[0]
    assert run(source, files, " ".join(" ".join(one) for one in given.items() if one[0] != unwanted)) is None
    assert stored() == labels


@pytest.mark.parametrize("option", ["--root .", "--dialect tab", "--path-column 1"])
def test_a_database_takes_no_options_of_lists(run, tmp_path, option):
    with lmdb.open(str(tmp_path / "in")) as database, database.begin(write=True) as transaction:
        for key, value in {b"num-samples": b"1", b"label-000000001": b"a", b"image-000000001": A_JPEG}.items():
            transaction.put(key, value)
    assert f"{option.split()[0]} does not apply" in run({}, {}, option)


def test_a_class_in_another_spelling_than_the_stored_one(run):
    assert run("file,class\n1.jpg,red fox\n", {}, "") is None
    other = "file,class\n2.jpg,Red_Fox\n"
    message = run(other, {}, "--append")
    assert "'Red_Fox', and the dataset has 'red fox'" in message
    assert run(other, {}, "--append " + re.search("--labels [a-z-]+", message)[0]) is None
    assert stored() == ["red fox", "Red_Fox"]


PAGES = [
    "file,x,y,w,h,text\n1.jpg,1,2,3,4,a\n1.jpg,5,6,7,8,b\n",
    "file;text;xMin;yMin;xMax;yMax\n1.jpg;a;1;2;3;4\n1.jpg;b;5;6;7;8\n",
    "file\tleft\ttop\twidth\theight\tconf\ttext\n1.jpg\t1\t2\t3\t4\t90\ta\n1.jpg\t5\t6\t7\t8\t91\tb\n",
    "file,links,oben,breit,hoch,text\n1.jpg,1,2,3,4,a\n1.jpg,5,6,7,8,b\n",
    'file,region,text\n1.jpg,"(1, 2, 3, 4)",a\n1.jpg,"(5, 6, 7, 8)",b\n',
    "page\tleft\ttop\twidth\theight\ttext\n1\t1\t2\t3\t4\ta\n1\t5\t6\t7\t8\tb\n",
    "file;x;y;text\n1.jpg;0,1;0,2;a\n1.jpg;0,3;0,4;b\n",
    "file;geometry;text\n1.jpg;POLYGON((1 2, 3 4, 5 6));a\n1.jpg;POLYGON((2 2, 3 4, 5 6));b\n",
    "file x0 y0 x1 y1 text\n1.jpg 1 2 3 4 a\n1.jpg 5 6 7 8 b\n",
    *(
        lines(*({"file": "1.jpg", key: shape(n), "text": text} for n, text in enumerate("ab")))
        for key, shape in {
            "box": lambda n: [n, 2, 3, 4],
            "polygon": lambda n: [[n, 2], [3, 4], [5, 6]],
            "where": lambda n: {"x": n, "y": 2.5, "w": 3, "h": 4},
        }.items()
    ),
]


@pytest.mark.parametrize("options", ["", "--label-column text"])
@pytest.mark.parametrize("source", PAGES, ids=range(len(PAGES)))
def test_boxes_on_pages_are_refused(run, source, options):
    message = run(source, {}, options)
    assert "detection file" in message and "--" not in message


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


NO_WAY_IN = [
    ("1.jpg,1,2,3,4,a\n1.jpg,5,6,7,8,b\n", {}, "", "detection file"),
    ("1.jpg 1 2 3 4 a\n1.jpg 5 6 7 8 b\n", {}, "", "detection file"),
    ("1.jpg 1,2,3,4,0\n1.jpg 5,6,7,8,1\n", {}, "", "detection file"),
    ("id,label\n1,a\n2,b\n", {}, "", "names end in .jpg"),
    ('[{"data": {"image": "1.jpg"}, "annotations": []}]', {}, "", "JSON-MIN"),
    ('{"train": [{"file": "1.jpg"}], "val": []}', {}, "", "no single text or number"),
    ('// March\n{"file": "1.jpg", "text": "a"}\n', {}, "", "JSON from line 2 on"),
    ('[["1.jpg", "a"]]', {}, "", "not of records"),
    (b"PK\x03\x04\x14\0", {}, "", "as CSV"),
    ('<?xml version="1.0"?>\n<words/>', {}, "", "is XML"),
    ({"1.jpg": None, "1_mask.png": MASK}, {}, "", "its mask on each line"),
    ({"images/1.jpg": None, "masks/1_mask.png": MASK}, {}, "", "its mask on each line"),
    ({"leftImg/a/1_img.png": None, "gtFine/a/1_ids.png": MASK}, {}, "", "its mask on each line"),
    ({"images/1.jpg": None, "labels/1.txt": "0 0.5 0.5 0.1 0.1"}, {}, "", "holds no masks"),
    ("1.jpg a\n", {"c.txt": "a 1532\nb 210\n"}, "--charset c.txt", "no ids"),
    ("1.jpg a\n", {"c.txt": '{"vocab": {"a": 1}}'}, "--charset c.txt", "looks like JSON"),
    ("1.jpg a\n", {"c.txt": "['a', 'b']"}, "--charset c.txt", "looks like JSON"),
    ("1.jpg a\n", {"c.txt": "0 1\n1 2\n"}, "--charset c.txt", "either side"),
]


@pytest.mark.parametrize(("source", "files", "given", "cause"), NO_WAY_IN, ids=range(len(NO_WAY_IN)))
def test_a_refusal_that_no_option_settles_names_none(run, source, files, given, cause):
    message = run(source, files, given)
    assert cause in message and " --" not in message


def test_shards_are_sent_to_index(run):
    members = {f"{key}.{field}": data for key in ("a", "__b") for field, data in (("jpg", A_JPEG), ("txt", b"x"))}
    assert "`shardkit index`" in run(
        {"train-0.tar": tar(members | {"__meta__/a.txt": b""}), "stats.json": "{}"}, {}, ""
    )
    shardkit.index("in", quiet=True)
    assert contents("in") == [("a", "x"), ("__b", "x")]


def test_images_inside_parquet_are_named_as_the_cause(run):
    import pyarrow.parquet

    table = pyarrow.table({"image": [{"bytes": A_JPEG, "path": "1.jpg"}], "text": ["a"]})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    assert "holds the images themselves" in run(file.getvalue(), {}, "")
