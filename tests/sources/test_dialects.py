"""Each dialect gives back the rows that went into it, however the file was saved, or is refused by name."""

import csv
import gzip
import io
import json
import random

import pytest
from hypothesis import given, strategies as st

from helpers import GOOD_IMAGES, contents, lay, read
from shardkit.errors import Fault, ManifestError, ShardkitError


def table(rows, header=("file_name", "text"), **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([*filter(None, [header]), *rows])
    return file.getvalue()


def lines(form, rows):
    return "".join(form(path, label) + "\n" for path, label in rows)


def escaped(label):
    return label.replace("\\", "\\\\").replace('"', '\\"')


def mmocr(rows, **options):
    entries = [{"instances": [{"text": label}], "img_path": path} for path, label in rows]
    return json.dumps({"metainfo": {"task_name": "textrecog"}, "data_list": entries}, **options)


# How to save rows, and the characters that the dialect cannot hold.
LINE = "\n\r"
SAVERS = {
    "csv": (table, "\r"),
    "csv, no header": (lambda rows: table(rows, None), "\r"),
    "csv, semicolons": (lambda rows: table(rows, ("Bild", "Wort"), delimiter=";"), "\r"),
    "csv, bars": (lambda rows: table(rows, ("PATH", "LABEL"), delimiter="|"), "\r"),
    "csv, all quoted": (lambda rows: table(rows, quoting=csv.QUOTE_ALL), "\r"),
    "csv, more columns": (
        lambda rows: table([(n, b, 32, a) for n, (a, b) in enumerate(rows)], ("", "Text", "height", "image")),
        "\r",
    ),
    "tsv": (lambda rows: table(rows, delimiter="\t"), "\r"),
    "icdar": (lambda rows: lines(lambda path, label: f'{path}, "{escaped(label)}"', rows), LINE),
    "mlt": (lambda rows: lines("{},Latin,{}".format, rows), LINE),
    "jsonl": (lambda rows: lines(lambda path, label: json.dumps({"text": label, "filename": path}), rows), ""),
    "json": (lambda rows: json.dumps([{"image": path, "label": label} for path, label in rows], indent=1), ""),
    "mmocr": (mmocr, ""),
    "mmocr, indented": (lambda rows: mmocr(rows, indent=4, ensure_ascii=False), ""),
    "doctr": (lambda rows: json.dumps(dict(rows), ensure_ascii=False), ""),
}
TRICKY = ["north gate", "007", "NA", " lead", 'say "hi", 12"', "\\frac{1}{2}\\n", "", "営業; a|b", '", "', "},{"]
ROWS = [(f"a b/{number}.jpg", label) for number, label in enumerate(TRICKY)]


@pytest.mark.slow
@pytest.mark.parametrize("dialect", SAVERS)
@given(st.data())
def test_round_trips(parse, dialect, data):
    save, barred = SAVERS[dialect]
    letters = st.sampled_from('",;| \t\n\\{}:a0') | st.characters(codec="utf-8", exclude_characters="\0\ufeff")
    labels = data.draw(st.lists(st.text(letters.filter(lambda one: one not in barred), max_size=8), max_size=6))
    rows = [(f"crop {at}.png", label) for at, label in enumerate(["plain", "words", *labels])]
    assert parse(save(rows), labels="text") == rows


@pytest.mark.parametrize("dialect", SAVERS)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\r\n", "\n").replace("\n", "\r\n"),
        lambda text: text.rstrip("\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["bom", "utf-16", "crlf", "unended", "blank", "gzip"],
)
def test_as_people_save_them(parse, dialect, resave):
    assert parse(resave(SAVERS[dialect][0](ROWS))) == ROWS


@pytest.mark.slow
@pytest.mark.parametrize("dialect", SAVERS)
def test_across_many_blocks(parse, dialect):
    save, barred = SAVERS[dialect]
    labels = TRICKY + ["two\nlines"] * ("\n" not in barred)
    rows = [(f"{number}.jpg", label) for number, label in enumerate(random.Random(0).choices(labels, k=50_000))]
    assert parse(save(rows)) == rows


@pytest.mark.parametrize(
    "above",
    [
        "Crops of 12/03/2026\n",
        "Export, March 2026\n,\n",
        "sep=,\n",
        "Labels,\n\n",
        "Image,Annotation\n",
        "Source,https://example.org/a\n",
    ],
)
def test_a_title_above_the_header(parse, above):
    assert parse(above + table(ROWS, ("File Name", "TEXT"))) == ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('filename,words\n1.jpg,Hello, world\n2.jpg,12" pipe\n', [("1.jpg", "Hello, world"), ("2.jpg", '12" pipe')]),
        ('1.jpg,"open\n2.jpg,"STOP"\n3.jpg,x\n', [("1.jpg", '"open'), ("2.jpg", '"STOP"'), ("3.jpg", "x")]),
        ('1.jpg,"STOP"\n2.jpg,"go"\n', [("1.jpg", "STOP"), ("2.jpg", "go")]),
        ("file, label\n1.jpg, a\n2.jpg,  b\n", [("1.jpg", "a"), ("2.jpg", " b")]),
        ("path;label;;\n1.jpg;a;;\n;;;\n2.jpg;b,c;;\n", [("1.jpg", "a"), ("2.jpg", "b,c")]),
        ("gate\t1.jpg\nway\t2.jpg\n", [("1.jpg", "gate"), ("2.jpg", "way")]),
        ("1.jpg\tgate\t100\t32\n2.jpg\t0209\t80\t32\n", [("1.jpg", "gate"), ("2.jpg", "0209")]),
        ('["1.jpg", "2.jpg"]\tx\n[a].jpg\ty\n', [("1.jpg", "x"), ("2.jpg", "x"), ("[a].jpg", "y")]),
        ("w.png,Latin,Yes, please\nx.png,None,\n", [("w.png", "Yes, please"), ("x.png", "")]),
        ("1.jpg RONALDO 1 RONALDO\n2.jpg 7 1 7\n", [("1.jpg", "RONALDO"), ("2.jpg", "7")]),
        ("17\t3.000000\tcats/a.jpg\n18\t10.000000\tb.jpg\n", [("cats/a.jpg", "3"), ("b.jpg", "10")]),
        ('{"file_name": "a.jpg", "text": 1.50}\n{"file_names": 1}\n', [("a.jpg", "1.50"), (2, Fault.BAD_ROW)]),
        ('{"file_names": ["a.jpg", "b.jpg"], "text": "x"}\n', [("a.jpg", "x"), ("b.jpg", "x")]),
        ('{"a.jpg": "x", "a.jpg": "y", "b.jpg": null}', [("a.jpg", "x"), ("a.jpg", "y"), (3, Fault.NO_LABEL)]),
        (
            '{"a.jpg": "\\u0000", "b.jpg": "\\ud800", "c.jpg": "x"}',
            [(1, Fault.BAD_LABEL), (2, Fault.BAD_LABEL), ("c.jpg", "x")],
        ),
        (
            'path,text,note\n1.jpg,a\n2.jpg,"b\nc",d\n3.jpg,e,f,g\n',
            [("1.jpg", "a"), ("2.jpg", "b\nc"), (5, Fault.BAD_ROW)],
        ),
    ],
)
def test_layouts(parse, text, expected):
    assert parse(text) == expected


def test_iam(parse):
    text = (
        "#--- words.txt ---#\n# format: z01-000u-00-00 ok 154 1 408 768 27 51 AT A\n"
        'z01-001u-00-00 ok 150 400 700 90 50 NN "river"\n'
        "z01-001-07 err 150 12 400 700 1500 90 The|river #1|.\nz01 bad\n"
    )
    word, line = ("z01/z01-001u/z01-001u-00-00.png", '"river"'), ("z01/z01-001/z01-001-07.png", "The river #1 .")
    assert parse(text) == [word, line, (5, Fault.BAD_ROW)]
    assert parse(text, dialect="iam-ok") == [word, (4, Fault.FILTERED), (5, Fault.BAD_ROW)]


@given(st.lists(st.text('ab#" 0.', min_size=1, max_size=6), min_size=1, max_size=5))
def test_round_trips_of_lists_with_ids(parse, labels):
    iam = "".join(f"z01-001-{at:02d} ok 1 2 3 4 5 6 {label.replace(' ', '|')}\n" for at, label in enumerate(labels))
    assert [label for _, label in parse(iam)] == labels
    coco = "".join(f"{at},|{label}|\n" for at, label in enumerate(labels))
    assert parse(coco, "val_words_gt.txt") == [(f"{at}.jpg", label) for at, label in enumerate(labels)]


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=5))
def test_round_trips_of_mxnet(parse, ids):
    text = "".join(f"{at}\t{number:f}\t{at}.jpg\n" for at, number in enumerate(ids))
    assert parse(text) == [(f"{at}.jpg", str(number)) for at, number in enumerate(ids)]


def test_parquet(tmp_path):
    import pyarrow.parquet

    paths, labels = zip(*ROWS, strict=True)
    pyarrow.parquet.write_table(pyarrow.table({"file_name": paths, "prompt": labels}), tmp_path / "metadata.parquet")
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("text", "message", "options", "label"),
    [
        ("file_name,kind,view\n1.jpg,Tank,air\n", "'kind', 'view'.*--label-column", {"label_column": "VIEW"}, "air"),
        ("1.jpg,a,0.9\n2.jpg,b,0.8\n", "--label-column", {"label_column": 2}, "a"),
        ("1.jpg,a,0.9\n2.jpg,b,0.8\n", "--label-column", {"dialect": "comma"}, "a,0.9"),
        ('{"image": "1.jpg", "text": "a", "label": 3}', "--label-column", {"label_column": "text"}, "a"),
        ("left,right,text\n1.jpg,2.jpg,a\n", "--path-column", {"path_column": "left"}, "a"),
        ('1.jpg,"0,00"\n2.jpg,a,b\n3.jpg,c\n', "line 1.*line 2.*--dialect csv", {"dialect": "csv"}, "0,00"),
        ('1.jpg,"0,00"\n' + "2.jpg,c\n" * 50_000 + "3.jpg,a,b\n", "line 50002.*comma", {"dialect": "comma"}, '"0,00"'),
        ("filename,class,xmin,ymin\n1.jpg,cat,1,2\n", "detection", {"label_column": "class"}, "cat"),
    ],
    ids=range(8),
)
def test_a_refusal_names_the_option_that_settles_it(parse, text, message, options, label):
    with pytest.raises(ManifestError, match=message):
        parse(text)
    assert parse(text, **options)[0] == ("1.jpg", label)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff377,117,463,117,465,130,378,130,Gate\n374,155,409,155,409,170,374,170,###\n",
        '{"imgs": {"1": {}}, "anns": {"2": {"utf8_string": "x", "bbox": [1, 2, 3, 4]}}}',
        '{"images": [{"file_name": "a.jpg"}],\n "annotations": []}',
        '{"metainfo": {"task_name": "textdet"}, "data_list": [{"img_path": "a.jpg", "instances": [{"text": "x"}]}]}',
        '{"a.jpg": {"polygons": [], "img_dimensions": [1, 2]}}',
        '{"file_name": "a.jpg", "height": 3, "annotations": [{"bbox": [1, 2, 3, 4]}]}\n',
    ],
)
def test_detection_files_are_refused(parse, text):
    with pytest.raises(ManifestError, match="detection file"):
        parse(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (mmocr(ROWS, indent=1)[:-200], r"line \d\d: not valid JSON"),
        (mmocr(ROWS) + mmocr(ROWS), "more follows"),
        ('{"a.jpg": "x"}\n{"b.jpg": "y"}\n', "line 1.*more follows"),
        ('{"a.jpg": "x", "b.jpg": ' + "[" * 100_000, "nested too deeply"),
        ('{"a.jpg": "x", "b.jpg": "' + "y" * 3_000_000 + '"}', "limit of 1 MB"),
        (gzip.compress(table(ROWS).encode())[:-12], "to its end"),
        ("file_name,text\n", "no rows"),
        ("a.jpg" + ",x" * 5000, "1,000 columns"),
    ],
    ids=range(8),
)
def test_broken_files(parse, content, message):
    with pytest.raises(ManifestError, match=message):
        parse(content)


@pytest.mark.parametrize("dialect", SAVERS)
def test_mutated_files_are_parsed_or_refused(parse, dialect):
    pick, sound = random.Random(dialect), SAVERS[dialect][0](ROWS).encode()
    for _ in range(150):
        data = bytearray(sound)
        for _ in range(pick.randint(1, 6)):
            at = pick.randrange(len(data) + 1)
            data[at : at + pick.choice([0, 1, 9])] = pick.choice(
                [b"", *(bytes([one]) for one in b'\n\t",;{}[]\\:\xff')]
            )
        try:
            assert parse(bytes(data))
        except ShardkitError as error:
            assert "list.txt" in str(error)


def test_numbers_by_a_lexicon(parse, tmp_path):
    lexicon = lay(tmp_path, {"l.txt": "null\r\n\r\ntwo words\r\nharbour\r\n"}) / "l.txt"
    found = parse("a.jpg 2\nb.jpg 0\nc.jpg 1\nd.jpg 9\ne.jpg x\n", lexicon=lexicon)
    assert found == [
        ("a.jpg", "two words"),
        ("b.jpg", "null"),
        ("c.jpg", ""),
        (4, Fault.UNKNOWN_ID),
        (5, Fault.BAD_LABEL),
    ]
    assert parse("1_Harbour_3.jpg 3\n", lexicon=lexicon) == [("1_Harbour_3.jpg", "Harbour")]
    with pytest.raises(ManifestError, match=r"'Harbour'.*'two words'"):
        parse("1_Harbour_2.jpg 2\n", lexicon=lexicon)
    with pytest.raises(ManifestError, match="--first-id 1"):
        parse("a.jpg 1\nb.jpg 4\n", lexicon=lexicon)
    assert parse("a.jpg 4\n", lexicon=lexicon, first_id=1) == [("a.jpg", "harbour")]


@pytest.mark.parametrize("blank", ["blank", "", "<blank>", "[CTCblank]"])
def test_ids_by_a_charset(parse, tmp_path, blank):
    charset = lay(tmp_path, {"c.txt": f'{blank}\n#\n \n"\n#\n字'}) / "c.txt"
    found = parse("a.jpg 1 2 3\nb.jpg 5 4 0 0\nc.jpg 1 0 1\nd.jpg 6\ne.jpg 1 x\n", charset=charset)
    assert found == [
        ("a.jpg", '# "'),
        ("b.jpg", "字#"),
        (3, Fault.UNKNOWN_ID),
        (4, Fault.UNKNOWN_ID),
        (5, Fault.BAD_LABEL),
    ]
    assert parse("7\t5\t1\t0\t0\ta.png\n", charset=charset) == [("a.png", "字#")]
    assert parse('{"file": "a.png", "ids": [5, 1]}', charset=charset) == [("a.png", "字#")]


@pytest.mark.parametrize("text", ["a\nb\nc\n", "abc", " \nb\nc"])
def test_a_charset_with_no_blank_is_never_guessed(parse, tmp_path, text):
    charset = lay(tmp_path, {"c.txt": text}) / "c.txt"
    with pytest.raises(ManifestError, match=f"--first-id 0 if .*'cb'.*--first-id 1 if .*'b{text[0]}'"):
        parse("a.jpg 2 1\n", charset=charset)
    assert parse("a.jpg 2 1\n", charset=charset, first_id=0) == [("a.jpg", "cb")]


def test_a_lexicon_is_no_charset(parse, tmp_path):
    with pytest.raises(ManifestError, match=r"line 2.*--lexicon"):
        parse("a.jpg 1 1\n", charset=lay(tmp_path, {"c.txt": "a\naachen\n"}) / "c.txt")


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ('file,script,text,split\na.png,Latin,foo,train\nb.png,Arabic,"x, y",val\n', {}, ["foo", "x, y"]),
        ("file,label,split\na.png,Latin,train\n", {}, ["Latin"]),
        ("file,text\n0_crop_1234.png,1234\n1_scan_5678.png,5678\n", {}, ["1234", "5678"]),
        ("id\ttext\tfile\n1\t12.00\ta.png\n", {}, ["12.00"]),
        ("0_foo_1.png\t1\n1_bar_2.png\t2\n", {"labels": "class"}, ["1", "2"]),
        ("Project,Receipts\nBild,Text,Kommentar\na.png,a,ok\n", {}, ["a"]),
        ("filename,words\na.png,foo,\nb.png,bar,\n", {}, ["foo", "bar"]),
        (",0,1\n0,a.png,foo\n1,b.png,bar\n", {}, ["foo", "bar"]),
        ("a.png, foo\nb.png, bar\n", {}, ["foo", "bar"]),
    ],
)
def test_tables_that_only_look_like_another_dialect(parse, text, options, labels):
    assert [label for _, label in parse(text, **options)] == labels


def test_digits_that_the_charset_could_spell_are_no_ids_by_guess(parse, tmp_path):
    charset = lay(tmp_path, {"c.txt": "\n".join(["blank", *"0123456789 "])}) / "c.txt"
    with pytest.raises(ManifestError, match="--labels char-ids or --labels text"):
        parse("a.jpg\t01 02 10\n", charset=charset)


def test_a_charset_is_never_decoded_by_guess(write_images, tmp_path, out):
    lay(tmp_path, {"gb.txt": "blank\n军\n西".encode("gb18030"), "resaved.txt": "blank\n军\n西\n"})
    with pytest.raises(ManifestError, match=r"gb.txt, line 2.*--charset-encoding"):
        write_images(GOOD_IMAGES, "good/0.jpg 2 1\n", charset=tmp_path / "gb.txt")
    with pytest.raises(ManifestError, match=r"resaved\.txt"):
        write_images(GOOD_IMAGES, "good/0.jpg 2 1\n", charset=tmp_path / "resaved.txt", charset_encoding="gb18030")
    write_images(GOOD_IMAGES, "good/0.jpg 2 1\n", charset=tmp_path / "gb.txt", charset_encoding="gb18030")
    assert contents(out) == [("good/0.jpg", "西军")]


def test_rows_merged_into_one_cell_are_flagged(parse):
    text = 'filename,words\n1.jpg,"open\n2.jpg,b\n3.jpg,12"\n'
    with pytest.raises(ManifestError, match=r"line 2.*look like other rows.*--dialect comma"):
        parse(text)
    assert [label for _, label in parse(text, dialect="comma")] == ['"open', "b", '12"']


def test_bars_are_unwrapped_in_coco_text_alone(write_images, out, parse):
    write_images({"train_words/1001.jpg": None}, "1001,|Main St,|\n", "train_words_gt.txt")
    assert contents(out) == [("1001.jpg", "Main St,")]
    assert parse("1001.jpg,|Main St|\n") == [("1001.jpg", "|Main St|")]


def test_a_list_of_paths_is_spread_in_a_table_with_quotes(parse):
    text = 'path\tlabel\n["a.jpg","b.jpg"]\tcat\nc.jpg\tx\nd.jpg\t"a ""b"" c"\n'
    assert parse(text) == [("a.jpg", "cat"), ("b.jpg", "cat"), ("c.jpg", "x"), ("d.jpg", 'a "b" c')]
