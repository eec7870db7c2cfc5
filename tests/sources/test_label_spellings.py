"""Charsets in each way that they are saved, separated characters, and the kind of label."""

import json

import pytest

from helpers import lay, read
from shardkit.errors import Fault
from shardkit.sources.charsets import Charset
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import Parsing
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions

BY_ID = {1: "b", 2: "7", 3: " ", 4: '"'}


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(["<blank>", *BY_ID.values()]),
        json.dumps(BY_ID, indent=2),
        json.dumps({entry: number for number, entry in reversed(BY_ID.items())} | {"[PAD]": 0}),
        json.dumps({entry: str(number) for number, entry in BY_ID.items()}),
        json.dumps({"blank": "first", "characters": 'b7 "'}, indent=1),
        '<ctc> 0\nb 1\n7 2\n<space> 3\n" 4\n',
        'b 1 \n7 2 \n  \n  3\n" 4 \n',
        '4\t"\r\n3\t \r\n2\t7\r\n1\tb\r\n',
        'blank\rb\r7\r<SPACE>\r"\r',
        '<blank>,b,7,<space>,"',
    ],
)
def test_a_charset_keeps_its_ids(parse, tmp_path, saved):
    file = lay(tmp_path, {"c": saved}) / "c"
    charset = Charset.load(file, "utf-8", None, None)
    assert (charset.characters, charset.first_id) == ('b7 "', 1)
    assert parse("1.jpg 4 1 3 2 0 0\n2.jpg 1 -1\n3.jpg 1 1\n", charset=file) == [
        ("1.jpg", '"b 7'),
        ("2.jpg", "b"),
        ("3.jpg", "bb"),
    ]


def test_a_table_may_leave_out_ids_and_end_with_its_padding(parse, tmp_path):
    file = lay(tmp_path, {"c": "0\ta\n2\tb\n3\t<nul>\n"}) / "c"
    assert parse("1.jpg 2 0 3 3\n2.jpg 1 0\n", charset=file) == [("1.jpg", "ba"), (2, Fault.UNKNOWN_ID)]


def test_four_ids_are_no_box(parse, tmp_path):
    file = lay(tmp_path, {"c": "blank\na\nb\n"}) / "c"
    assert parse('{"file": "1.jpg", "label": [1, 2, 2, 1]}', charset=file) == [("1.jpg", "abba")]


def test_decoded_ids_are_stripped_on_request(parse, tmp_path):
    options = {"charset": lay(tmp_path, {"c": " \na\nb\n"}) / "c", "first_id": 0}
    assert parse("1.jpg 1 0 2 0 0\n", **options) == [("1.jpg", "a b  ")]
    assert parse("1.jpg 1 0 2 0 0\n", strip_labels=True, **options) == [("1.jpg", "a b")]


@pytest.mark.parametrize(
    "saved", ['["gate 1", "way 2"]', '{"way 2": 1, "gate 1": 0}', "0\tgate 1\n1\tway 2\n", "gate 1\nway 2"]
)
def test_a_lexicon_keeps_its_numbers(parse, tmp_path, saved):
    assert parse("1.jpg 1\n", lexicon=lay(tmp_path, {"l": saved}) / "l") == [("1.jpg", "way 2")]


@pytest.mark.parametrize(
    ("typed", "separator", "label"),
    [
        ("n o <space> 7", " ", "no 7"),
        ("n o   7", " ", "no 7"),
        ("e\u0301 t e\u0301 ", " ", "e\u0301te\u0301"),
        ("a|||b| |c", "|", "a|b c"),
        ("|a|b|", "|", "ab"),
        ("a, b", ", ", "ab"),
        ("", " ", ""),
    ],
)
def test_separated_characters_are_joined(parse, typed, separator, label):
    assert parse(f"1.jpg\t{typed}\n", label_separator=separator) == [("1.jpg", label)]


def test_words_are_never_joined(parse):
    assert parse("1.jpg\tnorth gate\n2.jpg\ta <unk>\n", label_separator=" ") == [
        (1, Fault.BAD_LABEL),
        (2, Fault.BAD_LABEL),
    ]


@pytest.mark.parametrize(
    "labels",
    [
        ["x ^ { 2 } + 1", "a = b"],
        ["\\frac { a } { b }", "1 + 2", "a - b"],
        ["A B C", "north", "gate"],
        ["a", "b"],
        ["steam train", "night train"],
        ["01 23 45 67 89", "06 12 34 56 78"],
        ["Tel 01 23 45 67", "Fax 01 23 45 68"],
        ["f(1,2,3,4)"],
    ],
)
def test_text_that_only_looks_like_something_else(parse, labels):
    rows = [(f"{number}.jpg", label) for number, label in enumerate(labels)]
    assert parse("".join(f"{path} {label}\n" for path, label in rows)) == rows


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("path,class\n1.jpg,cat\n", "class"),
        ("path,Category_ID\n1.jpg,3\n", "class"),
        ("path,label\n1.jpg,cat\n", "text"),
        ("path,text,points,x,y\n1.jpg,a,10,4,5\n", "text"),
        ('{"image": "1.jpg", "class_name": "cat"}', "class"),
    ],
)
def test_the_heading_says_the_kind(tmp_path, text, kind):
    manifest = Manifest(lay(tmp_path, {"m": text}) / "m", Parsing(), None)
    assert ManifestReader(manifest, LabelOptions()).description.label_kind == kind


def test_no_labels_are_needed_with_labels_none(parse, tmp_path):
    assert parse("file,a,b\n1.jpg,x,y\n", labels="none") == [("1.jpg", "")]
    assert parse('{"file": "1.jpg"}\n', labels="none") == [("1.jpg", "")]
    assert read(lay(tmp_path, {"1.jpg": None, "a/2.png": None}), labels="none") == [("1.jpg", ""), ("a/2.png", "")]
