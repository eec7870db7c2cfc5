"""Columns come back exactly, or their rows are rejected by name."""

import csv
import json
import math
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import given, settings, strategies as st

import shardkit
from helpers import encoded, lay, pixels, rejects, run, write
from shardkit.errors import ManifestError, UsageError
from shardkit.schema.block import Block
from shardkit.schema.field import LabelStats, new_column

ROWS = 6
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=6)
texts |= st.sampled_from(["007", "NA", "null", "\x01", "\x02x", '"', "a,b", "1.5", "[1]", "%s"])
names = st.text("abé字 /%.", min_size=1, max_size=4).map(str.strip).filter(bool)
ints = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, -1, 127, 128, 2**53 + 1])
floats = st.floats(allow_nan=False, allow_subnormal=False)  # TensorFlow's threads take those for 0
VALUES = {
    "text": texts,
    "class": names,
    "bool": st.booleans(),
    "int": ints,
    "float": floats,
    "ints": st.lists(ints, max_size=3),
    "floats": st.lists(floats, max_size=3) | st.lists(floats, min_size=2, max_size=2),
    "multilabel": st.lists(names, max_size=3, unique=True),
    "json": st.recursive(
        st.booleans() | st.integers() | floats | texts,
        lambda inner: st.lists(inner | st.none(), max_size=2) | st.dictionaries(texts, inner, max_size=2),
        max_leaves=4,
    ),
}


@st.composite
def tables(draw):
    """The type of each column, and its values."""
    types = draw(
        st.dictionaries(
            st.text("xyé字 -%", min_size=1, max_size=3).map("c{}z".format),
            st.sampled_from(sorted(VALUES)),
            min_size=1,
            max_size=4,
        )
    )
    columns = {}
    for name, kind in types.items():
        values = VALUES[kind] | st.none() if draw(st.booleans()) else VALUES[kind]
        columns[name] = [draw(VALUES[kind]), *draw(st.lists(values, min_size=ROWS - 1, max_size=ROWS - 1))]
    return types, columns


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return lay(tmp_path_factory.mktemp("images"), {f"{row}.png": pixels(row, 8, 8) for row in range(400)})


def records_of(columns):
    rows = zip(*columns.values(), strict=True)
    return [{"file": f"{at}.png", "text": "a"} | dict(zip(columns, row, strict=True)) for at, row in enumerate(rows)]


def save_json_lines(file, columns, types):
    file.write_text("".join(json.dumps(record) + "\n" for record in records_of(columns)))


def save_json(file, columns, types):
    file.write_text(json.dumps(records_of(columns), indent=1))


def save_parquet(file, columns, types):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records_of(columns)), file)


def save_table(file, columns, types):
    spelled = {
        name: [json.dumps(one) if types[name] == "json" and one is not None else one for one in values]
        for name, values in columns.items()
    }
    with file.open("w", newline="") as text:
        writer = csv.DictWriter(text, ["file", "text", *columns], lineterminator="\n")
        writer.writeheader()
        writer.writerows(records_of(spelled))


def can_hold(save, kind, value):
    """A table has one empty cell for nothing and for no text, and line ends of its own. Parquet has no mixed types."""
    if save is save_table and kind == "text" and value is not None:
        return value != "" and value.isprintable()
    return not (save is save_table and kind == "multilabel" and value is None) and not (
        save is save_parquet and kind == "json"
    )


def stored(location, split=None):
    samples = sorted(shardkit.open(location, split), key=lambda sample: sample.row)
    return {name: [sample.columns[name] for sample in samples] for name in samples[0].columns}


def plain(values):
    values = values.numpy() if hasattr(values, "numpy") else values
    listed = values.tolist() if hasattr(values, "tolist") else values
    return [one.decode() if isinstance(one, bytes) else one for one in listed]


def from_batch(data, batch, name, kind):
    """Undo what a batch makes of a column."""
    values = plain(batch[name])
    if kind == "class":
        return [data.classes_of(name)[one] for one in values]
    if kind == "multilabel":
        return [sorted(np.array(data.classes_of(name))[np.flatnonzero(row)].tolist()) for row in values]
    if f"{name}_length" in batch:
        return [row[:count] for row, count in zip(values, plain(batch[f"{name}_length"]), strict=True)]
    return list(map(json.loads, values)) if kind == "json" else values


def loaders(data, **options):
    from torch.utils.data import DataLoader

    for method in data.batches, data.torch_loader, data.tf_dataset:
        yield method(4, shuffle=False, workers=0, **options)
    samples = data.torch_dataset(**options)
    yield DataLoader(samples, 4, collate_fn=samples.collate)
    yield [samples.collate([samples[at] for at in range(len(samples))])]


@pytest.mark.slow
@settings(max_examples=60)
@given(tables(), st.sampled_from([save_table, save_json_lines, save_json, save_parquet]), st.booleans(), st.booleans())
def test_random_columns_come_back_exactly(tf, images, table, save, starts_as_tar, has_transform):
    types, columns = table
    if not all(can_hold(save, types[name], value) for name, values in columns.items() for value in values):
        save = save_json_lines
    with tempfile.TemporaryDirectory() as folder:
        manifest, first, copy = (Path(folder, name) for name in ("m", "first", "copy"))
        formats = ["webdataset", "tfrecord"] if starts_as_tar else ["tfrecord", "webdataset"]
        save(manifest, columns, types)
        options = {"dialect": "csv"} if save is save_table else {}
        write(
            manifest, first, root=images, keep_columns=types, format=formats[0], shuffle=False, shard_size=4, **options
        )
        write(first, copy, format=formats[1])
        assert repr(stored(first)) == repr(stored(copy)) == repr({name: columns[name] for name in stored(first)})
        assert stored(first).keys() == columns.keys() and shardkit.verify(copy, quiet=True).ok
        listed = [json.loads(line)["columns"] for line in run("ls", copy)[1].splitlines()]
        assert {name: [one[name] for one in listed] for name in columns} == columns
        tars = sorted(map(str, (first if starts_as_tar else copy).glob("*.tar")))
        members = [one["json"] for one in webdataset.WebDataset(tars, shardshuffle=False).decode()]
        assert repr({name: [one[name] for one in members] for name in columns}) == repr(columns)

        data, whole = (
            shardkit.open(copy),
            [at for at in range(ROWS) if None not in [own[at] for own in columns.values()]],
        )
        lists = [name for name, kind in types.items() if kind in ("ints", "floats")]
        varying = [
            name
            for name in lists
            if len(sizes := {len(one) for one in columns[name] if one is not None}) > 1 or sizes == {0}
        ]
        fields = {name: name for name in [*columns, *(f"{name}_length" for name in varying)]}
        transform = (lambda sample, rng: sample) if has_transform else None
        for loader in loaders(data, fields=fields, skip_missing=True, transform=transform):
            batches = list(loader)
            for name, kind in types.items():
                expected = [sorted(columns[name][at]) if kind == "multilabel" else columns[name][at] for at in whole]
                assert [one for batch in batches for one in from_batch(data, batch, name, kind)] == expected


@pytest.fixture
def put(images, tmp_path, out):
    """Writes a table with one column, "x"."""

    def put(cells, keep="x", to=out, **options):
        lines = [f"{row}.png\ta\t{cell}\n" for row, cell in enumerate(cells)]
        manifest = lay(tmp_path, {"m.tsv": "".join(["file\ttext\tx\n", *lines])}) / "m.tsv"
        return write(manifest, to, root=images, keep_columns=keep, dialect="tab", **options)

    return put


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["True", "false", "NA"], "bool", [True, False, None]),
        (["1", "0"], "int", [1, 0]),
        (["1", "-20", ""], "int", [1, -20, None]),
        (["1", "NA", " 3"], "int", [1, None, 3]),
        (["9223372036854775807", "1"], "int", [2**63 - 1, 1]),
        (["1", "0.5", "1e-3", ".5", "-inf", "nan"], "float", [1.0, 0.5, 0.001, 0.5, -math.inf, None]),
        (["1.000000000000000056e-01", "0.2500000000000000000000"], "float", [0.1, 0.25]),
        (["[1, 2]", "[]", "[3 4 5]"], "ints", [[1, 2], [], [3, 4, 5]]),
        (["[1, 2]", "[0.5]"], "floats", [[1.0, 2.0], [0.5]]),
        (['{"a": [1, null]}', '["b"]'], "json", [{"a": [1, None]}, ["b"]]),
        *(
            (cells, "text", [cell or None for cell in cells])
            for cells in [
                ["007", "12"],
                ["+49", "1"],
                ["18446744073709551615", "1"],
                ["9007199254740993", "0.5"],
                ["0.12345678901234567890123", "0.5"],
                ["NA", "NA"],
                ["NA", "EU"],
                ["1,234", "5"],
                ["[007]", "[1]"],
                ["[sic]", "{"],
                ["1e999999", "1"],
                ["١٢", "3"],
                ["", ""],
                [*map(str, range(399)), "x"],
            ]
        ),
    ],
)
def test_a_type_comes_from_all_rows(put, out, cells, kind, values):
    assert put(cells).columns == {"x": kind}
    assert repr(stored(out)["x"]) == repr(values)


def with_semicolons(folder, cells):
    rows = "".join(f"{row}.png;a;{cell}\n" for row, cell in enumerate(cells))
    return lay(folder, {"m.csv": f"file;text;x\n{rows}"}) / "m.csv"


def test_a_point_that_could_separate_thousands_is_refused(images, tmp_path, out):
    manifest = with_semicolons(tmp_path, ["1.200", "3", "45.000"])
    with pytest.raises(ManifestError, match=r"'1.200'.*thousands.*x:float"):
        write(manifest, out, root=images, keep_columns="x")
    lay(tmp_path, {"m.tsv": "file\ttext\tx\ty\n0.png\ta\t1.200\t0,98\n"})
    with pytest.raises(ManifestError, match="could separate thousands"):
        write(tmp_path / "m.tsv", out, root=images, keep_columns="all")
    write(manifest, out, root=images, keep_columns="x:float")
    assert stored(out) == {"x": [1.2, 3.0, 45.0]}
    write(manifest, tmp_path / "ints", root=images, keep_columns="x:int", max_bad=2)
    assert stored(tmp_path / "ints") == {"x": [3]}
    write(with_semicolons(tmp_path, ["1.200", "0.125"]), tmp_path / "sure", root=images, keep_columns="x")
    assert stored(tmp_path / "sure") == {"x": [1.2, 0.125]}


@pytest.mark.parametrize(
    ("cells", "odd", "numbers"),
    [
        (["3", "1,234", "0,98"], "1,234", [3.0, 1.234, 0.98]),
        (["3", "#DIV/0!", "0.5"], "#DIV/0!", [3.0, 0.5]),
        (["3", "007", "+49"], None, [3.0, 7.0, 49.0]),
        (["3", "moss", "fern"], None, [3.0]),
    ],
)
def test_numbers_that_are_kept_as_text_get_a_remark(images, tmp_path, out, cells, odd, numbers):
    manifest = with_semicolons(tmp_path, cells)
    [source] = write(manifest, out, root=images, keep_columns="x").manifests
    assert stored(out) == {"x": cells}
    assert [f"since {odd!r}" in remark for remark in source.remarks if "x:float" in remark] == [True] * bool(odd)
    write(manifest, tmp_path / "floats", root=images, keep_columns="x:float", max_bad=2)
    assert stored(tmp_path / "floats") == {"x": numbers}


@pytest.mark.parametrize("save", [save_json_lines, save_json, save_parquet])
def test_values_that_know_their_types_keep_them(images, tmp_path, out, save):
    columns = {"code": ["7", ""], "count": [7, None], "tags": [["a"], []], "ratio": [1.0, 0.1]}
    columns |= {} if save is save_parquet else {"mixed": [1, "1"], "long": [2**70, 1], "digits": [2**53 + 1, 0.5]}
    save(tmp_path / "m", columns, {})
    write(tmp_path / "m", out, root=images, keep_columns="all")
    assert repr(stored(out)) == repr(columns)


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("bool", "No", False),
        ("int", "-0", 0),
        ("int", "007", 7),
        ("int", "3.0", 3),
        ("int", "1e3", 1000),
        ("float", "50,89", 50.89),
        ("float", "+2", 2.0),
        ("ints", "1 2", [1, 2]),
        ("ints", "(1,)", [1]),
        ("floats", "0,5; 1,5", [0.5, 1.5]),
        ("floats", "[1. 2.]", [1.0, 2.0]),
        ("class", " 007 ", "007"),
        ("class", "3.0", 3),
        ("multilabel", "red fox|fern|fern", ["red fox", "fern"]),
        ("multilabel", "['a', \"b's\"]", ["a", "b's"]),
        ("multilabel", "3 1", ["3", "1"]),
        ("multilabel", "", []),
        ("json", '"007"', "007"),
    ],
)
def test_a_given_type_takes_other_spellings(put, out, kind, cell, value):
    put([cell], f"x:{kind}")
    assert repr(stored(out)["x"]) == repr([value])


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        *(("int", cell) for cell in ["3.5", "9223372036854775808", "1.23457E+17", "1_000", "١", "x", "1e9999"]),
        *(("multilabel", cell) for cell in ["[0, 1, 0, 1]", "0 1 1"]),
        ("floats", "1,5 2,5"),
        ("json", "9" * 5000),
        *(("float", cell) for cell in ["9007199254740993", "1e400", "1e-400", "1,234", "0x10", "1 2"]),
        *(("ints", cell) for cell in ["[1, 2.5]", "[1, null]", "[[1]]", "1,,2", "[1, 2, ..., 9]"]),
        ("bool", "2"),
        ("floats", "[1, x]"),
        *(("multilabel", cell) for cell in ["[1.5, [2]]", "['a' 'b']", '{"a": 1}']),
        *(("json", cell) for cell in ["{'a': 1}", '"\\ud800"', "[" * 200 + "]" * 200, "[" * 100_000]),
    ],
    ids=lambda value: value[:20],
)
def test_a_value_that_does_not_fit_is_a_reject_that_names_it(put, out, kind, cell):
    assert put(["", "", cell], f"x:{kind}").reasons == {"bad_value": 1}
    [reject] = rejects(out)
    assert reject["line"] == 4 and reject["detail"].startswith(f"the column 'x' has {cell[:100]!r}")


@pytest.mark.parametrize("save", [save_json_lines, save_json])
def test_a_key_may_have_quotes_and_backslashes(images, tmp_path, out, save):
    columns = {'size "in"': [1, 2], "a\\b": ["x", "y"]}
    save(tmp_path / "m", columns, {})
    write(tmp_path / "m", out, root=images, keep_columns="all")
    assert stored(out) == columns


def test_values_that_no_column_holds(images, tmp_path, out):
    save_parquet(tmp_path / "m", {"x": ["a", "a", "a\0b", "y" * 1_000_001, "a"], "y": [None] * 4 + [b"\xff"]}, {})
    with pytest.raises(ManifestError, match="'y' has a value of the type bytes, which no column can hold"):
        write(tmp_path / "m", out, root=images, keep_columns="all")
    assert write(tmp_path / "m", out, root=images, keep_columns="x", max_bad=2).written == 3
    nul, long = (one["detail"] for one in rejects(out))
    assert "'x' has a" in nul and "limit of 1,000,000 characters" in long


def test_parquet_keeps_nanoseconds_and_decimals_but_not_the_index_of_pandas(images, tmp_path, out):
    when = pyarrow.array([1577934245123456789], pyarrow.timestamp("ns"))
    columns = {"when": when, "price": [Decimal("12345678901234567.89")], "__index_level_0__": [5]}
    pyarrow.parquet.write_table(pyarrow.table({"file": ["0.png"], "text": ["a"]} | columns), tmp_path / "m")
    assert write(tmp_path / "m", out, root=images, keep_columns="all").columns == {"when": "text", "price": "json"}
    assert '{"when": "2020-01-02 03:04:05.123456789", "price": 12345678901234567.89}' in run("ls", out)[1]


def test_a_class_column_knows_missing_ids_and_two_spellings(put, out):
    with pytest.raises(ManifestError, match=r"'en'.*'EN'.*keep the column as text"):
        put(["en", "EN"], "x:class")
    put(["10", "NA", "2"], "x:class")
    assert stored(out) == {"x": [10, None, 2]}


@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        ("int", ["2,0", "2,5"], [2]),
        ("float", ["12,5", "1.234", "1.234,5"], [12.5, 1234.5]),
        ("floats", ["3,25", "1,2,3", "1,5 2,5"], [[1.0, 2.0, 3.0]]),
    ],
)
def test_a_table_with_semicolons_rejects_the_numbers_with_two_readings(images, tmp_path, out, kind, cells, values):
    write(with_semicolons(tmp_path, cells), out, root=images, keep_columns=f"x:{kind}", max_bad=2)
    assert stored(out) == {"x": values}


def test_a_labels_numbers_keep_their_places(images, tmp_path, out):
    files = {"a.csv": "file,x,y\n0.png,1,2\n1.png,,NA\n", "b.csv": "file,Y,X\n2.png,4,3\n"}
    first, second = (lay(tmp_path, files) / name for name in files)
    options = {"root": images, "labels": "floats"}
    with pytest.raises(ManifestError, match="'Y,X', and the other samples in 'x,y'"):
        write([first, second], out, **options)
    assert write(first, out, **options).reasons == {"no_label": 1}
    with pytest.raises(ManifestError, match="in that order, with --label-column"):
        write(second, out, append=True, **options)
    write(second, out, append=True, label_column="x,y", **options)
    assert [sample.label for sample in shardkit.open(out)] == [[1.0, 2.0], [3.0, 4.0]]


def test_a_known_class_with_a_space_excuses_no_other(images, tmp_path, out):
    lay(tmp_path, {"a.csv": "file,tags\n0.png,red fox|c\n", "b.csv": "file,tags\n1.png,red fox\n2.png,c fern\n"})
    write(tmp_path / "a.csv", out, root=images, labels="multilabel")
    with pytest.raises(ManifestError, match="what separates the classes in 'c fern'"):
        write(tmp_path / "b.csv", out, root=images, labels="multilabel", append=True)


def test_numbered_headings_head_a_pair(images, tmp_path, out):
    lay(tmp_path, {"m.csv": "img1,img2,same\n0.png,1.png,1\n0.png,2.png,0\n"})
    report = write(tmp_path / "m.csv", out, root=images, labels="bool", keep_columns="img2:image")
    assert (report.written, report.columns, report.has_warnings) == (2, {"img2": "image"}, False)


@pytest.mark.parametrize("cells", [["haze primary", "water"], ["a;b", "c,d"]])
def test_classes_with_no_clear_separator_are_refused(put, cells):
    with pytest.raises(ManifestError, match="cannot tell what separates the classes"):
        put(cells, "x:multilabel")


def test_names_are_matched_and_renamed(images, tmp_path, out):
    manifest = lay(tmp_path, {"m.csv": ",file,text,Width,Writer,note\n0,0.png,a,12,ada,x\n"}) / "m.csv"
    report = write(manifest, out, root=images, keep_columns="width,writer,6")
    assert stored(out) == {"column_width": [12], "writer": ["ada"], "column_6": ["x"]}
    assert "The name 'width' is shardkit's own, so that column is stored as 'column_width'." in str(report)
    assert list(write(manifest, tmp_path / "all", root=images, keep_columns="all").columns) == [
        "column_Width",
        "Writer",
        "note",
    ]
    with pytest.raises(ManifestError, match=r"no column 'author'.*not used: .*'Writer'"):
        write(manifest, tmp_path / "refused", root=images, keep_columns="author")
    for keep in "writer:number", "writer,Writer", "writer,,note":
        with pytest.raises(UsageError, match="--keep-columns"):
            write(manifest, tmp_path / "refused", root=images, keep_columns=keep)


@pytest.mark.parametrize(
    ("headings", "problem"),
    [
        ([f"c{at}" for at in range(101)], "limit of 100 columns"),
        (["é" * 33], "at most 64 bytes"),
        (["x", "x"], "several columns 'x'"),
        (["x", "X"], "under one name"),
        (["x", "x/text"], "under one name"),
    ],
)
def test_limits_and_clashing_names(images, tmp_path, out, headings, problem):
    manifest = lay(tmp_path, {"m.csv": f"file,text,{','.join(headings)}\n0.png,a{',w' * len(headings)}\n"}) / "m.csv"
    with pytest.raises(ManifestError, match=problem):
        write(manifest, out, root=images, keep_columns="all")


def test_as_many_columns_as_allowed_with_the_longest_names(images, tmp_path, out):
    names = [f"{chr(0x4E00 + at)}{'字' * 20}" for at in range(92)] + [f"{at}{'字' * 21}" for at in range(8)]
    text = f"file,text,{','.join(names)}\n0.png,a{',1' * 92}{',1.png' * 8}\n"
    write(
        lay(tmp_path, {"m.csv": text}) / "m.csv",
        out,
        root=images,
        path_column="file",
        resize=4,
        keep_columns=["all", *(f"{name}:mask" for name in names[92:])],
    )
    assert list(stored(out)) == names


def test_a_key_that_comes_late_is_never_lost(images, tmp_path, out):
    records = records_of({"early": [1] * 300})
    records[-1]["late"] = 0.5
    manifest = lay(tmp_path, {"m.jsonl": "\n".join(map(json.dumps, records))}) / "m.jsonl"
    with pytest.raises(ManifestError, match="--keep-columns all,late"):
        write(manifest, out, root=images, keep_columns="all")
    with pytest.raises(ManifestError, match="no value for the key 'never'"):
        write(manifest, out, root=images, keep_columns="never")
    write(manifest, out, root=images, keep_columns="all,late")
    assert stored(out) == {"early": [1] * 300, "late": [None] * 299 + [0.5]}


def test_a_kept_column_still_names_the_splits_and_pages_are_still_refused(images, tmp_path, out):
    lay(tmp_path, {"m.csv": "file,text,subset\n0.png,a,train\n1.png,b,test\n"})
    assert write(tmp_path / "m.csv", out, root=images, keep_columns="subset").splits == {"train": 1, "test": 1}
    assert stored(out, "test") == {"subset": ["test"]}
    lay(tmp_path, {"m.csv": "file,x,y,w,h,text\n0.png,1,2,3,4,a\n0.png,5,6,7,8,b\n"})
    with pytest.raises(ManifestError, match="detection file"):
        write(tmp_path / "m.csv", tmp_path / "pages", root=images, keep_columns="all")


@pytest.mark.parametrize(
    ("text", "options", "labels", "classes"),
    [
        ("file,target\n0.png,50.89\n1.png,-3\n", {"labels": "float"}, [50.89, -3.0], None),
        ("file;score\n0.png;50,89\n", {"labels": "float"}, [50.89], None),
        ("file;score\n0.png;50,891\n", {"labels": "float"}, [50.891], None),
        ("file;x;y\n0.png;1,250;2\n", {"labels": "floats"}, [[1.25, 2.0]], None),
        ('{"file": "0.png", "age": 50.89}', {"labels": "float"}, [50.89], None),
        ("0.png 0.5 2\n1.png 1 3\n", {"labels": "floats"}, [[0.5, 2.0], [1.0, 3.0]], None),
        ("file,x,y,w,h\n0.png,1,2,3,4.5\n", {"labels": "floats"}, [[1.0, 2.0, 3.0, 4.5]], None),
        ("file;a;b;c\n0.png;0,5;x;2\n", {"labels": "floats", "label_column": ["c", "a"]}, [[2.0, 0.5]], None),
        ('{"file": "0.png", "a": 1, "b": 0.5}', {"labels": "floats"}, [[1.0, 0.5]], None),
        (
            "id, file, moss, fern, reed\n1, 0.png, 1, 1, 0\n2, 1.png, 0, 0, 0\n",
            {"labels": "multilabel"},
            [[0, 1], []],
            ["moss", "fern", "reed"],
        ),
        ("file,moss\n0.png,1\n1.png,0\n", {"labels": "multilabel"}, [[0], []], ["moss"]),
        ("file,Bald,Male\n0.png,-1,1\n1.png,-1,-1\n", {"labels": "multilabel"}, [[1], []], ["Bald", "Male"]),
        ("file,moss,fern\n0.png,0,1\n1.png,1.0,0.0\n", {"labels": "class"}, [1, 0], ["moss", "fern"]),
        ('{"file": "0.png", "moss": false, "fern": true}', {"labels": "multilabel"}, [[1]], ["moss", "fern"]),
        ('{"file": "0.png", "tags": ["b c", "a"]}', {"labels": "multilabel"}, [[1, 0]], ["a", "b c"]),
        ("file,tags\n0.png,b a\n1.png,\n", {"labels": "multilabel", "label_separator": " "}, [[1, 0], []], ["a", "b"]),
        ("file,tags\n0.png,3 1\n", {"labels": "multilabel"}, [[3, 1]], ["0", "1", "2", "3"]),
    ],
)
def test_labels_that_are_numbers_or_several_classes(images, tmp_path, out, text, options, labels, classes):
    write(lay(tmp_path, {"m.txt": text}) / "m.txt", tmp_path / "first", root=images, shuffle=False, **options)
    write(tmp_path / "first", out, format="webdataset")
    data = shardkit.open(out)
    assert repr(([sample.label for sample in data], data.classes)) == repr((labels, classes))
    [batch] = data.batches(2, shuffle=False, fields="label")
    is_flags = options["labels"] == "multilabel"
    assert batch.tolist() == ([[at in own for at in range(len(classes))] for own in labels] if is_flags else labels)


@pytest.mark.parametrize(
    ("text", "labels", "reason", "detail"),
    [
        ("file,age\n0.png,1\n1.png,old\n", "float", "bad_value", "the label has 'old'"),
        ("file,age\n0.png,1\n1.png,nan\n", "float", "no_label", "no label"),
        ("file,a,b\n0.png,1,0\n1.png,-1,1\n2.png,0,1\n", "multilabel", "bad_value", "-1 in place of a 0 or a 1 for a"),
        ("file,a,b\n0.png,1,0\n1.png,1,1\n", "class", "bad_value", "a 1 for a and b"),
    ],
)
def test_a_label_that_does_not_fit(images, tmp_path, out, text, labels, reason, detail):
    write(lay(tmp_path, {"m.csv": text}) / "m.csv", out, root=images, labels=labels)
    [reject] = rejects(out)
    assert (reject["line"], reject["reason"]) == (3, reason) and detail in reject["detail"]


def test_decimal_labels_are_never_taken_for_text(images, tmp_path, out):
    with pytest.raises(ManifestError, match="--labels float if"):
        write(lay(tmp_path, {"m.csv": "file,target\n0.png,50.89\n1.png,3\n"}) / "m.csv", out, root=images)


def test_stock_tensorflow_reads_every_type(tf, images, tmp_path, out):
    columns = {
        "id": [2**63 - 1, -(2**63), 0, None],
        "score": [0.1, 1e300, -2.0, None],
        "writer": ["é", "", "007", None],
        "kind": ["b", "a", "b", None],
        "box": [[300, -1], [], [0], None],
        "curve": [[0.5, 2.0], [], [0.1], None],
        "tags": [["y", "x"], [], ["y"], None],
        "pair": ["1.png", "2.png", "3.png", None],
    }
    save_json_lines(tmp_path / "m", columns, {})
    report = write(
        tmp_path / "m", out, root=images, shuffle=False, keep_columns="all,kind:class,tags:multilabel,pair:image"
    )
    assert "other readers get score, curve rounded" in str(report)
    single = {"id": -7, "score": 0.0, "score/text": "", "writer": "?", "kind": -1, "pair": "?", "curve/text": ""}
    kinds = {int: tf.int64, float: tf.float32, str: tf.string}
    features = {name: tf.io.FixedLenFeature([], kinds[type(value)], value) for name, value in single.items()}
    features |= {
        name: tf.io.RaggedFeature(tf.float32 if name == "curve" else tf.int64) for name in ("box", "curve", "tags")
    }
    [records] = tf.data.TFRecordDataset(str(out / "train-00000.tfrecord")).batch(4)
    found = {
        name: own.to_list() if name in ("box", "curve", "tags") else own.numpy().tolist()
        for name, own in tf.io.parse_example(records, features).items()
    }
    np.testing.assert_array_equal(found.pop("score"), np.float32([0.1, np.inf, -2, np.nan]))
    assert found == {
        "id": [2**63 - 1, -(2**63), 0, -7],
        "score/text": [b"0.1", b"1e+300", b"-2.0", b""],
        "writer": ["é".encode(), b"", b"007", b"?"],
        "kind": [1, 0, 1, -1],
        "box": [[300, -1], [], [0], []],
        "curve": [[0.5, 2.0], [], [float(np.float32(0.1))], []],
        "curve/text": [b"[0.5, 2.0]", b"[]", b"[0.1]", b""],
        "tags": [[1, 0], [], [1], []],
        "pair": [*(encoded(pixels(at, 8, 8), "PNG") for at in (1, 2, 3)), b""],
    }
    assert all(tf.train.Example.FromString(record).features.feature["image/text"] for record in records.numpy())


@pytest.mark.parametrize("kind", ["int", "float"])
@given(st.lists(st.from_regex(r"\A[-+ ]?[0-9]{0,20}([.,][0-9]{0,3})?(e-?[0-9]{1,3})?\Z"), min_size=1, max_size=3))
def test_the_quick_check_of_numbers_agrees_with_the_close_one(kind, cells):
    field, block = new_column("x", kind), Block.of(["a"] * len(cells), [""] * len(cells), range(len(cells)))
    block.cells[field.name] = cells
    field.parse(block, LabelStats("", type(field)))
    close = list(map(field.stored_cell, cells))
    assert (block.faults > 0).tolist() == [cell is None for cell in close]
    assert field.identities(field.stored(cells)) == field.identities([cell or "" for cell in close])
