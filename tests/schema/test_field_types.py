"""A field type is one class and one line, and nothing else asks which type it has."""

import ast
from pathlib import Path

import numpy as np
import pytest

import shardkit
from helpers import contents, write
from shardkit.schema import FIELD_TYPES
from shardkit.schema.values import ValueField
from shardkit.sources import options

PACKAGE = Path(shardkit.__file__).parent


class PercentField(ValueField):
    type_name = "percent"
    expected = "percentage"
    dtype = np.float64
    sign = "[0-9]+ ?%"

    def spell(self, cell):
        return repr(int(cell[:-1]) / 100 if cell.endswith("%") else float(cell))


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_a_new_field_type_is_written_copied_loaded_and_described(corpus, tmp_path, out, monkeypatch, format):
    monkeypatch.setitem(FIELD_TYPES, "percent", f"{__name__}:PercentField")
    monkeypatch.setattr(options, "LABELS", (*options.LABELS, "percent"))  # as the line would, at import
    paths = [path for path, _ in corpus.rows[:4]]
    rows = [("file", "label\twet"), *zip(paths, ["5%\t1%", "20 %\t2%", "half\t3%", "100%\t4%"], strict=True)]
    given = {"labels": "percent", "keep_columns": "wet", "format": format, "shuffle": False}
    report = write(corpus.listing(tmp_path / "m.txt", rows), tmp_path / "first", root=corpus.root, **given)
    write(tmp_path / "first", out)

    assert (report.reasons, report.columns) == ({"bad_value": 1}, {"wet": "percent"})
    assert contents(out) == [(paths[0], 0.05), (paths[1], 0.2), (paths[3], 1)]
    [batch] = shardkit.open(out).batches(3, size=(8, 8), shuffle=False)
    assert (batch["label"].tolist(), batch["wet"].tolist()) == ([0.05, 0.2, 1], [0.01, 0.02, 0.04])
    assert "Column 'wet': percent" in str(shardkit.info(out))
    assert shardkit.verify(out, quiet=True).ok
    assert shardkit.index(out).splits == {"train": 3}
    assert '<bdi class="label">0.2</bdi>' in Path(shardkit.preview(out, output=tmp_path / "page.html")).read_text()


def test_only_the_field_types_and_the_readers_that_detect_them_branch_on_a_kind_of_label():
    kinds, found = {*options.LABELS} - {"none"}, set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            # A comparison, or a table by kind.
            parts = [node.left, *node.comparators] if isinstance(node, ast.Compare) else getattr(node, "keys", [])
            if kinds & {getattr(word, "value", None) for part in parts for word in getattr(part, "elts", [part])}:
                found.add(file.relative_to(PACKAGE).as_posix())
    assert "sources/reading.py" in found
    assert {name for name in found if not name.startswith(("schema/", "sources/"))} == set()
