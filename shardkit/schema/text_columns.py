"""The type `text` as a column, which has no alphabet."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import json_string
from shardkit.schema.block import Block
from shardkit.schema.cells import MARKS, TEXT_MARK, has_mark, unmarked
from shardkit.schema.field import Batch, Feature
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.values import ValueField


def _texts(cells: list[str]) -> list[str]:
    return list(map(unmarked, cells)) if any_has(cells, TEXT_MARK) else cells


class TextColumn(ValueField):
    """A stored cell is the text itself. It keeps its mark only where it would pass for a missing or a marked one."""

    type_name = "text"
    expected = "text"
    dtype = np.object_
    needs_value = False
    usual = rf"[^\0{''.join(MARKS)}][^\0]*+"

    def are_usual(self, cells: list[str], whole: str) -> bool:
        return not has_mark(whole)

    def spell(self, cell: str) -> str:
        text = unmarked(cell)
        return text if text and not text.startswith(MARKS) else TEXT_MARK + text

    def features(self, block: Block) -> dict[str, Feature]:
        cells, rows = self.present(block)
        texts = _texts(cells)
        encoded = block.encoded(self.name) if texts is block.cells[self.name] else list(map(str.encode, texts))
        return {self.feature_name: Feature(encoded, rows=rows)}

    def json_texts(self, cells: list[str]) -> list[str]:
        texts = list(map(json_string, _texts(cells)))
        return [text if cell else "null" for cell, text in zip(cells, texts, strict=True)] if "" in cells else texts

    def value(self, cell: str) -> str:
        return unmarked(cell)

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        return {self.key: _texts(cells)}

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        return Counter(_texts(self.filled(sidecar)))
