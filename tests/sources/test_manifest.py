import os

import pytest
from hypothesis import given, strategies as st

from helpers import cli, contents, lay
from shardkit.errors import Fault, ManifestError
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import Parsing
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions

ROWS = [("a/1.jpg", "north gate"), ("b c.PNG", "007"), ("字.jpg", ' "NA" \\frac'), ("a/2.jpg", "")]
CLEAN = "".join(f"{path}\t{label}\n" for path, label in ROWS)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\t", " ").replace("\n", "\r").replace("\r", "\n", 1),
        CLEAN.replace("\t", " "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN[:-1],
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "\n\n" + CLEAN.replace("\n", "\n \t\n"),
        CLEAN.replace("\n", "\t\t\n"),
        "Path\tLABEL\n" + CLEAN,
        "Crops of 12/03/2026\n\nfile name\ttext\n" + CLEAN,
        "Exported 2026\nimage label\n" + CLEAN.replace("\t", " "),
    ],
)
def test_lists_as_people_save_them(parse, saved):
    assert parse(saved) == ROWS


LABELS = st.text(st.characters(codec="utf-8", exclude_characters="\0\t\n\r"), max_size=12)


@given(st.lists(LABELS, min_size=1, max_size=8), st.sampled_from("\t "))
def test_labels_keep_every_character(parse, labels, separator):
    rows = [(f"crop {at}.jpg", label) for at, label in enumerate(labels)]
    assert (
        parse(
            "".join(f"{path}{separator}{label}\n" for path, label in rows),
            labels="text",
            dialect={"\t": "tab", " ": "space"}[separator],
        )
        == rows
    )


def test_a_row_that_does_not_fit_is_a_fault_with_its_line(parse):
    text = "a.jpg\n\nb.jpg\tx\nc.jpg\tx\ty\nd.jpg\tx\ne.jpg\tx\n"
    assert parse(text) == [(1, Fault.BAD_ROW), ("b.jpg", "x"), (4, Fault.BAD_ROW), ("d.jpg", "x"), ("e.jpg", "x")]


def test_lines_are_counted_across_blocks(parse):
    found = parse("".join(f"{row}.jpg\t字{row}\r\n" for row in range(50_000)) + "oops\n")
    assert found == [(f"{row}.jpg", f"字{row}") for row in range(50_000)] + [(50_001, Fault.BAD_ROW)]


@pytest.mark.parametrize("labels", [None, "text"])
@pytest.mark.parametrize("numbers", [True, False])
def test_mjsynth_gives_the_cased_word(parse, labels, numbers):
    rows = [("./a_b/3/45_Harbour_34901.jpg", "Harbour"), ("./1/46_NULL_52.jpg", "NULL"), ("./1/4_002_1.jpg", "002")]
    text = "".join(path + f" {path[:-4].rpartition('_')[2]}" * numbers + "\n" for path, _ in rows)
    assert parse(text, labels=labels) == rows


@pytest.mark.parametrize("name", ["word_{row}_{code}.jpg", "{row}_crop_{code}.jpg", "{row}_{row}_{code}.jpg"])
def test_captchas_named_like_mjsynth_keep_their_digits(parse, name):
    rows = [(name.format(row=row, code=code), code) for row, code in enumerate(["2260", "0209", "5083"])]
    assert parse("".join(f"{path} {label}\n" for path, label in rows)) == rows


@pytest.mark.parametrize(
    "text", ["a.jpg 12\nb.jpg 0\n", "a.jpg 1 2 3\nb.jpg 4 5\n", "a.jpg\t3.0\nb.jpg\t-1\nc.jpg\t\n"]
)
def test_numbers_are_never_stored_by_guess(parse, text):
    with pytest.raises(ManifestError, match=r"line 1.*--labels text.*--labels class"):
        parse(text)
    assert parse(text, labels="text")[0] == ("a.jpg", text[6 : text.index("\n")])


def test_one_leading_zero_far_down_means_text(parse):
    assert parse("a.jpg 12\n" * 40_000 + "b.jpg 012\n")[-1] == ("b.jpg", "012")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n\r\n", "is empty"),
        (b"PK\x03\x04\0\0", "spreadsheet.*as CSV"),
        ("a.jpg\tx\nb.jpg\t中文\n".encode("gb18030"), "line 2.*--encoding"),
        (CLEAN.encode("utf-16-le"), "line 1.*--encoding"),
        (b"a.jpg\tx\nb.jpg\t" + b"y" * 1_000_000 + b"\n", "line 2: over the limit of 1 MB"),
        (b"\x01\0", "line 1.*binary"),
        (b"a.jpg\nb.jpg\n", "line 1"),
        (b'a.jpg\t[{"transcription": "x", "points": []}]\n', "detection"),
    ],
    ids=range(9),
)
def test_refusals_name_file_line_and_cause(parse, content, message):
    with pytest.raises(ManifestError, match=f"list.txt.*{message}"):
        parse(content)


def test_a_named_encoding(parse):
    assert parse("a.jpg\t中文\n".encode("gb18030"), encoding="gb18030") == [("a.jpg", "中文")]


@pytest.mark.parametrize(
    "line", [" " * 900_000, "." * 900_000, "a.jpg" * 180_000, "1_" * 450_000, "a/" * 450_000], ids=range(5)
)
def test_long_odd_lines_do_not_hang(parse, line):
    for rows in "a.jpg x\n", "a.jpg\tx\n", "1_Word_2.jpg 2\n":
        assert len(parse(rows * 3 + line + "x\n")) == 4


@given(st.lists(st.sampled_from([*'\t\n\r ,;|"\\[]{}:0_é\ufeff', "a.jpg", "1_A_2.jpg", "text", "path"]), max_size=30))
def test_any_text_is_parsed_or_refused(parse, pieces):
    try:
        assert parse("".join(pieces))
    except ManifestError as error:
        assert "list.txt" in str(error)


@pytest.mark.parametrize("separator", "\t ")
def test_first_rows_with_no_extension_are_no_title(parse, separator):
    rows = [("scans/a", "x"), ("scans/b", "y"), *ROWS]
    assert parse("".join(f"{path}{separator}{label}\n" for path, label in rows)) == rows


def test_a_wrong_named_encoding(parse):
    with pytest.raises(ManifestError, match="utf-16-le"):
        parse(b"a.jpg\txy\nb", encoding="utf-16")


@pytest.mark.parametrize("label", ['"0,00"', '"say ""hi"""'])
def test_a_spreadsheets_quotes_are_never_stored_by_guess(parse, label):
    text = f"a.jpg\tplain\nb.jpg\t{label}\n"
    with pytest.raises(ManifestError, match=r"line 2.*spreadsheet.*--dialect tsv.*--dialect tab"):
        parse(text)
    assert parse(text, dialect="tab") == [("a.jpg", "plain"), ("b.jpg", label)]
    assert parse(text, dialect="tsv")[1] == ("b.jpg", label[1:-1].replace('""', '"'))
    # A spreadsheet would have quoted the inch mark too.
    assert parse(text + 'c.jpg\t12" pipe\n')[1] == ("b.jpg", label)


def test_chinese_paths_and_a_bom_in_any_locale(tmp_path, out):
    lay(tmp_path, {"图片/字.png": None, "gt.txt": '\ufeff图片\\字.png, "é"\r\n'})
    assert cli("write", tmp_path / "gt.txt", out, env=os.environ | {"LC_ALL": "C"}).returncode == 0
    assert contents(out) == [("图片\\字.png", "é")]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.jpg \nb.jpg  lead\n", ["", " lead"]),
        ("a.jpg,No. 5, Main St\nb.jpg,x\n", ["No. 5, Main St", "x"]),
        ("filename,words\na.jpg,1.50\nb.jpg,12\n", ["1.50", "12"]),
        ("a.jpg north gate\nb.jpg x\n", ["north gate", "x"]),
        ("1_Gate_7.jpg gate!\n2_Way_9.jpg way\n", ["gate!", "way"]),
    ],
    ids=["empty", "commas", "numbers", "spaces", "words"],
)
def test_labels_stay_as_typed(parse, text, labels):
    assert [label for _, label in parse(text, "annotation_train.txt")] == labels


def test_a_list_may_come_through_a_pipe(corpus, out):
    text = f'path,label\n{corpus.rows[0][0]},"a, b"\n'
    assert cli("write", "/dev/stdin", out, "--root", corpus.root, input=text).returncode == 0
    assert contents(out) == [(corpus.rows[0][0], "a, b")]


def test_quotes_far_down_a_table_are_known_before_a_row_is_read(tmp_path):
    lay(tmp_path, {"m.csv": "path\tlabel\n" + "a.jpg\tplain\n" * 100_000 + 'b.jpg\t"a ""b"""\n'})
    reader = ManifestReader(Manifest(tmp_path / "m.csv", Parsing(), None), LabelOptions())
    assert reader.description.dialect == "tsv"
    assert list(reader)[-1].labels[-1] == 'a "b"'
