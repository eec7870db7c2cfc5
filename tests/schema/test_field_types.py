"""A field type is one class and one line, and nothing else asks which type it has."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import shardkit
from helpers import contents, write
from shardkit.errors import Fault
from shardkit.schema import FIELD_TYPES
from shardkit.schema.field import Field, Spec
from shardkit.sources import options

PACKAGE = Path(shardkit.__file__).parent


class YesNoField(Field):
    type_name = "yes-no"
    counted_noun = "answers"

    def parse(self, block, stats):
        block.cells[self.name] = [cell.strip().lower() for cell in block.cells[self.name]]
        block.reject(np.array([cell not in ("yes", "no") for cell in block.cells[self.name]]), Fault.BAD_LABEL)

    def features(self, block):
        return {"image/answer": np.array([int(self.value(cell)) for cell in block.cells[self.name]])}

    def member(self, block):
        return "answer", block.encoded(self.name)

    def value(self, cell):
        return cell == "yes"

    def specs(self, image, max_length):
        return {"label": Spec(np.bool_)}

    def collate(self, cells, max_length):
        return {"label": np.array([self.value(cell) for cell in cells])}

    def count(self, sidecar):
        return Counter(sidecar.cells(self.name).tolist())


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_a_new_field_type_is_written_copied_loaded_and_described(corpus, tmp_path, out, monkeypatch, format):
    monkeypatch.setitem(FIELD_TYPES, "yes-no", f"{__name__}:YesNoField")
    monkeypatch.setattr(options, "LABELS", (*options.LABELS, "yes-no"))  # as the line would, at import
    paths = [path for path, _ in corpus.rows[:4]]
    manifest = corpus.listing(tmp_path / "m.txt", zip(paths, ["Yes", "no", "perhaps", "yes "], strict=True))
    report = write(manifest, tmp_path / "first", root=corpus.root, labels="yes-no", format=format, shuffle=False)
    write(tmp_path / "first", out)

    assert report.reasons == {"bad_label": 1}
    assert contents(out) == [(paths[0], True), (paths[1], False), (paths[3], True)]
    [batch] = shardkit.open(out).batches(3, size=(8, 8), shuffle=False)
    assert batch["label"].tolist() == [True, False, True]
    assert "2 answers in use; the rarest: 'no' 1, 'yes' 2" in str(shardkit.info(out))
    assert shardkit.verify(out, quiet=True).ok
    assert shardkit.index(out).splits == {"train": 3}
    assert '<bdi class="label">no</bdi>' in Path(shardkit.preview(out, output=tmp_path / "page.html")).read_text()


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
