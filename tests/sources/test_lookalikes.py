"""Lists that look like another kind of list are read rightly, or refused with an option that does that."""

import pytest

from shardkit.errors import ManifestError

URLS = [
    "http://h/{}.png;jsessionid=SECRET",
    "http://h/get?file={}.png&w=200",
    "http://h/get?file={}.png&token=SECRET",
    "http://h/{}.png/full",
]


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("", "{}\t{}", {}),
        ("", "{}\t{}", {"dialect": "tab"}),
        ("", "{} {}", {}),
        ("", "{},{}", {}),
        ("", "{}|{}", {}),
        ("", '"{}";{}', {}),
        ("url,text\n", "{},{}", {}),
        ("url,text\n", "{},{}", {"dialect": "csv"}),
        ("text,url\n", "{1},{0}", {}),
    ],
)
def test_a_url_may_go_on_after_the_extension(parse, url, header, row, options):
    rows = [(url.format(number), f"w{number}") for number in range(3)]
    assert parse(header + "".join(row.format(*one) + "\n" for one in rows), **options) == rows


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("http://h/1.png;a,b\n", ("http://h/1.png", "a,b")),
        ("http://h/1.png;x=1\n", ("http://h/1.png", "x=1")),
        ("url;text\nhttp://h/?f=1.png&crop=1,2;a\n", ("http://h/?f=1.png&crop=1,2", "a")),
        ("source,file,text\nhttp://h/?f=1.png&w=2,1.png,a\n", ("1.png", "a")),
    ],
)
def test_a_url_ends_with_its_cell(parse, text, row):
    assert parse(text) == [row]


def test_a_url_that_could_end_in_two_places_is_refused(parse):
    text = "http://h/?f=1.png&crop=1,2 a\n"
    with pytest.raises(ManifestError, match=r"--dialect csv .* --dialect space"):
        parse(text)
    assert parse(text, dialect="csv") == [("http://h/?f=1.png&crop=1", "2 a")]
    assert parse(text, dialect="space") == [("http://h/?f=1.png&crop=1,2", "a")]


def test_a_session_is_never_taken_for_a_cell(parse):
    with pytest.raises(ManifestError, match="in quotes") as refusal:
        parse("url;text\nhttp://h/1.png;jsessionid=SECRET;a\n")
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("second", ["file,score,text", "text,file,score", "File,Score,Text", '"file","score","text"'])
def test_a_second_header_in_another_order_is_refused(parse, separator, second):
    text = "file,text,score\n" + "1.png,a,9\n" * 300 + f"{second}\n2.png,9,b\n"
    with pytest.raises(ManifestError, match=r"line 302: .* second header"):
        parse(text.replace(",", separator))


def test_a_second_header_with_more_columns_is_refused(parse):
    with pytest.raises(ManifestError, match=r"line 3: .* second header"):
        parse("file,text\n1.png,a\nfile,writer,text\n2.png,ada,b\n")


def test_a_second_header_may_rename_a_column_that_is_not_used(parse):
    rows = parse("file,text,writer\n1.png,file,text\nfile,text,author\n2.png,b,ada\n")
    assert (rows[0], rows[-1]) == (("1.png", "file"), ("2.png", "b"))


@pytest.mark.parametrize(
    ("form", "column"), [("-> {}", 3), ("= {}", 3), ("- {}", 3), ("{} 0.91", 2), ("0.5 {}", 3), ("=> {} 1.0", 3)]
)
def test_an_arrow_or_a_score_on_every_row_is_refused(parse, form, column):
    rows = [("1.png", "north gate"), ("2.png", "way")]
    text = "".join(f"{path} {form.format(label)}\n" for path, label in rows)
    with pytest.raises(ManifestError, match=rf"--label-column {column} .* --dialect space"):
        parse(text)
    assert parse(text, label_column=column) == rows
    assert parse(text, dialect="space") == [(path, form.format(label)) for path, label in rows]


@pytest.mark.parametrize(
    "labels", [["- ab", "cd ef"], ["EUR 0.91", "EUR 2.50"], ["12 + 3 =", "45 + 6 ="], ['"a"', "b"]]
)
def test_other_words_are_part_of_the_label(parse, labels):
    rows = [(f"{number}.png", label) for number, label in enumerate(labels)]
    assert parse("".join(f"{path} {label}\n" for path, label in rows)) == rows


def test_quotes_on_every_row_of_a_space_list_go(parse):
    text = '1.png "north  gate"\n2.png "12"" pipe"\n'
    assert parse(text) == [("1.png", "north  gate"), ("2.png", '12" pipe')]
    assert parse(text, dialect="space") == [("1.png", '"north  gate"'), ("2.png", '"12"" pipe"')]
    assert parse('1.png "a b" train\n2.png "c" val\n') == [("1.png", "a b"), ("2.png", "c")]


@pytest.mark.parametrize("end", ["\x1a", "\r\n\x1a"])
def test_the_end_mark_of_dos_is_no_part_of_a_label(parse, end):
    assert parse(f"1.png a\r\n2.png b{end}") == [("1.png", "a"), ("2.png", "b")]
