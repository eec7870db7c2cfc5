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
