"""Every line of a list is a sample, a reject, a row that is left out, or a title that a remark reports."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from helpers import lay
from shardkit.errors import Fault
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import DIALECTS, FOLDER_DIALECTS, Parsing
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions

# By dialect: a row, its path, and a header. {x} is the extension, which may be none.
LISTS = {
    "tab": ("q{n}{x}\t{label}", "q{n}{x}", "path\tlabel"),
    "tsv": ('"q{n}{x}"\t"{label}"', "q{n}{x}", '"file"\t"text"'),
    "comma": ("q{n}{x},{label},", "q{n}{x}", "filename,words,"),
    "csv": ("q{n}{x};{label}", "q{n}{x}", "id;label"),
    "space": ("q{n}{x} {label}", "q{n}{x}", "image label"),
    "paths": ("q{n}{x}", "q{n}{x}", "path"),
    "mjsynth": ("./1/{n}_{label}_{n}.jpg {n}", "./1/{n}_{label}_{n}.jpg", "path number"),
    "icdar": ('q{n}{x}, "{label}"', "q{n}{x}", "file, text"),
    "mlt": ("q{n}{x},Latin,{label}", "q{n}{x}", None),
    "iam": ("z01-001-{n:02d} {state} 1 2 3 4 5 6 {label}", "z01/z01-001/z01-001-{n:02d}.png", "# id state text"),
    "iam-ok": ("z01-001-{n:02d} {state} 1 2 3 4 5 6 {label}", "z01/z01-001/z01-001-{n:02d}.png", "# id state text"),
    "mxnet": ("{n}\t{n}.000000\tq{n}.jpg", "q{n}.jpg", None),
    "coco-text": ("{n},{label}", "{n}.jpg", None),
    "cute80": ("q{n}{x} {label} 1 {label}", "q{n}{x}", None),
    "jsonl": ('{{"file": "q{n}{x}", "text": "{label}"}}', "q{n}{x}", None),
}
DOCUMENTS = {
    "json": lambda rows: [{"image": path, "text": label} for path, label in rows],
    "mmocr": lambda rows: {"data_list": [{"img_path": path, "instances": [{"text": label}]} for path, label in rows]},
    "doctr": dict,
}
FOUND_UNASKED = {"tab", "csv", "space", "icdar", "mlt", "iam", "mxnet", "cute80", "jsonl"}
LABELS = st.sampled_from(["Name", "image", "path", "text", "id", "label", "File", "s", "gate", "字"])


def reading(file, **options):
    reader = ManifestReader(Manifest(file, Parsing(**options), None), LabelOptions())
    rows = [row for one in reader for row in zip(one.lines.tolist(), one.paths, one.labels, one.faults, strict=True)]
    return reader, rows


def test_every_dialect_is_tried():
    assert {*LISTS, *DOCUMENTS, *FOLDER_DIALECTS} == set(DIALECTS)


@pytest.mark.parametrize("dialect", LISTS)
@settings(max_examples=25, derandomize=True)
@given(st.data())
def test_lines_in_are_lines_out(tmp_path_factory, dialect, data):
    form, path_form, header = LISTS[dialect]
    extension = data.draw(st.sampled_from([".jpg", ""]))
    titles = data.draw(st.sampled_from([[], ["Crops of March"], ["Crops of March", "# by Ada"]]))
    has_header = header is not None and data.draw(st.booleans())
    # Without a header or extensions, nothing tells a title from a row of words.
    may_have_title = dialect != "jsonl" and (has_header or extension or dialect not in ("space", "paths"))
    lines = (titles if may_have_title else []) + ([header] if has_header else [])
    title_count, samples, left_out, misfits = len(lines), {}, set(), set()
    for number, label in enumerate(data.draw(st.lists(LABELS, min_size=6, max_size=30))):
        cells = {"n": number, "x": extension, "label": label, "state": "err" if number % 4 == 3 else "ok"}
        lines.append(form.format(**cells))
        if dialect == "iam-ok" and cells["state"] == "err":
            left_out.add(len(lines))
        else:
            stored = {"paths": "", "mxnet": str(number)}.get(dialect, label)
            samples[len(lines)] = path_form.format(**cells), stored
        extra = data.draw(st.sampled_from([None, "", "  ", "misfit"])) if number % 3 == 2 else None
        if extra == "misfit":
            lines.append("q99\tcut\tshort" if dialect == "paths" else "q99")
            misfits.add(len(lines))
        elif extra is not None:
            lines.append(extra)
    end = data.draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text = end.join(lines) + data.draw(st.sampled_from([end, ""]))
    file = tmp_path_factory.getbasetemp() / "accounted.txt"
    file.write_bytes(text.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))))
    is_guessed = dialect in FOUND_UNASKED and data.draw(st.booleans())
    options = {"labels": "none"} if dialect == "paths" else {"label_column": 2} if dialect == "comma" else {}
    reader, rows = reading(file, dialect=None if is_guessed else dialect, **options)

    assert len(rows) + reader.titles == sum(bool(line.strip()) for line in lines)
    assert {line: (path, label) for line, path, label, fault in rows if not fault} == samples
    assert {line for line, *_, fault in rows if fault == Fault.FILTERED} == left_out
    assert {line for line, *_, fault in rows if fault == Fault.BAD_ROW} == misfits
    assert reader.titles == title_count
    assert any(remark.startswith(f"{title_count} line") for remark in reader.remarks) == bool(title_count)


@pytest.mark.parametrize("dialect", DOCUMENTS)
@settings(max_examples=10, derandomize=True)
@given(st.lists(LABELS | st.none(), min_size=1, max_size=20), st.sampled_from(["\n", "\r\n", "\r"]))
def test_entries_in_are_entries_out(tmp_path_factory, dialect, labels, end):
    listed = [(f"q{number}.jpg", label) for number, label in enumerate(["gate", *labels])]
    file = tmp_path_factory.getbasetemp() / "accounted.json"
    file.write_bytes(json.dumps(DOCUMENTS[dialect](listed), indent=1).replace("\n", end).encode("utf-8-sig"))
    assert [(path, None if fault else label) for _, path, label, fault in reading(file)[1]] == listed


@pytest.mark.parametrize("separator", ",\t ")
@pytest.mark.parametrize("at", [0, 1, 20])
def test_a_label_like_a_heading_makes_no_header(parse, separator, at):
    rows = [(f"scans/{number}", "Name" if number == at else "gate") for number in range(30)]
    assert parse("".join(f"{path}{separator}{label}\n" for path, label in rows)) == rows


@pytest.mark.parametrize(
    ("text", "bad_line"),
    [
        ("1.jpg a\n2.jpg b\n3.jpg north4.jpg gate\n", 3),
        ("1.jpg,a\n2.jpg,b\n3.jpg,north4.jpg,gate\n", 3),
        ('1.jpg,a\n2.jpg,b\n3.jpg,"north, ga', 3),
        ("path,text,writer\n1.jpg,a,ada\n2.jpg,b,bob\n3.jpg,nor", 4),
        ('{"file": "1.jpg", "text": "a"}\n{"file": "2.jpg", "text": "b"}\n{"file": "3.jpg", "te', 3),
        ("crops/3.j\n1.jpg\ta\n2.jpg\tb\n", 1),
    ],
)
def test_a_cut_or_joined_line_is_a_reject(parse, text, bad_line):
    assert set(parse(text)) == {("1.jpg", "a"), ("2.jpg", "b"), (bad_line, Fault.BAD_ROW)}


def test_a_label_may_mention_a_file_or_hold_a_cr(parse):
    assert parse("0.jpg see 1.jpg now\n1.jpg a\rb\n") == [("0.jpg", "see 1.jpg now"), ("1.jpg", "a\rb")]


def test_line_ends_across_pieces(parse):
    rows = [(f"{number}.jpg", "x" * (number % 7)) for number in range(60_000)]
    assert parse("".join(f"{path}\t{label}\r" for path, label in rows)) == rows


def test_the_header_of_a_joined_file_is_a_title(tmp_path):
    lay(tmp_path, {"m.csv": "file,text,set\n1.jpg,a,train\n" + "file,text,set\n2.jpg,b,val\n"})
    reader, rows = reading(tmp_path / "m.csv")
    assert ([row[:3] for row in rows], reader.titles) == ([(2, "1.jpg", "a"), (4, "2.jpg", "b")], 2)


def test_each_guess_is_a_remark(tmp_path):
    lay(tmp_path, {"m.csv": 'March\nfile;class;by\n1.jpg;"a;b";ada\n'})
    assert reading(tmp_path / "m.csv")[0].remarks == [
        "read as semicolon-separated, with the path in column 'file', the label in column 'class'; not used: 'by'",
        f"paths start from {tmp_path}",
        "the labels are taken as classes, going by the heading 'class'",
        "line 3: '1.jpg' -> 'a;b'",
        "2 lines taken as a title, header or comment: line 1 ('March'), line 2 ('file;class;by')",
        "quotes are taken off, as in CSV, going by line 3 ('1.jpg;\"a;b\";ada')",
    ]


def test_a_prefix_that_no_path_has_is_a_remark(tmp_path):
    file = lay(tmp_path, {"m.txt": "old/1.jpg a\n"}) / "m.txt"
    assert reading(file, drop_prefix="new")[0].remarks[-1] == "no path starts with the --drop-prefix"
    assert "--drop-prefix" not in str(reading(file, drop_prefix="old")[0].remarks)


def test_the_files_of_a_folder_that_are_not_read_are_counted(tmp_path):
    lay(tmp_path / "a", {"cat/1.jpg": None, "dog/2.jpg": None, "dog/3.heic": "?"})
    assert "1 file with no image's extension, such as 'dog/3.heic'" in reading(tmp_path / "a")[0].remarks[-1]
    lay(tmp_path / "b", dict.fromkeys(["images/1.jpg", "masks/1.png", "masks/2.png", "extra/3.jpg"]))
    remarks = reading(tmp_path / "b")[0].remarks
    assert remarks[0].endswith("not used: 'extra/'") and remarks[-1].startswith("1 mask more than")
