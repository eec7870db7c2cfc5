"""The field type `bool`."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from shardkit.names import TRUTHS
from shardkit.schema.cells import means_missing, unmarked
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.values import ValueField


class BoolField(ValueField):
    """Only the words true and false show this type, since 0 and 1 may be numbers, and "no" a word."""

    type_name = "bool"
    expected = "truth value, such as true, false, 1 or 0"
    dtype = np.bool_
    usual = "true|false"
    sign = "(?i:true|false)"

    def spell(self, cell: str) -> str:
        if means_missing(text := unmarked(cell).strip()):
            return ""
        if text.lower() not in TRUTHS:
            raise ValueError
        return "true" if TRUTHS[text.lower()] else "false"

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        return Counter(self.filled(sidecar))
