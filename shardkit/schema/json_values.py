"""The field type `json`: any value that JSON can spell. A batch has its text."""

import sys

import numpy as np

from shardkit.runtime.display import json_string
from shardkit.schema.block import Block
from shardkit.schema.cells import JSON, TEXT_MARK, as_json
from shardkit.schema.field import Batch, Feature
from shardkit.schema.number_lists import FloatsField
from shardkit.schema.values import ValueField


class JsonField(ValueField):
    type_name = "json"
    expected = "JSON value"
    dtype = np.object_
    needs_value = False
    usual = FloatsField.usual
    sign = r"[\[{].*"

    def spell(self, cell: str) -> str:
        if cell.startswith(TEXT_MARK):
            return json_string(cell[1:])
        text = as_json(JSON.decode(cell))
        text.encode()  # which refuses half a surrogate pair
        if len(text) > sys.int_info.default_max_str_digits:
            self.value(text)  # which refuses a number with more digits
        return "" if text == "null" else text

    def features(self, block: Block) -> dict[str, Feature]:
        return {self.feature_name: Feature(list(map(str.encode, self.json_texts(block.cells[self.name]))))}

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        return {self.key: self.json_texts(cells)}
