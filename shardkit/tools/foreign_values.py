"""The values that a sample of a foreign shard has beside its image: in features, in members and in a .json member."""

import mmap
import re
from typing import Any

from shardkit.formats.foreign import ForeignRecord, Value
from shardkit.formats.webdataset import JSON_MEMBER
from shardkit.schema.cells import JSON, TEXT_MARK, UNFIT_MARK, as_json, as_typed, cell_of

_IS_NUMBERS = re.compile(r"[-+0-9.eE]+|\[[-+0-9.eE, ]*\]")


def _cell(data: mmap.mmap, values: list[Value], is_member: bool) -> str:
    """A feature's numbers have no brackets, since nothing tells one number from a list of one."""
    if not any(isinstance(value, slice) for value in values):
        return " ".join(map(as_json, values)) or "[]"
    try:
        texts = [data[value].decode() for value in values if isinstance(value, slice)]
    except UnicodeError:
        return f"{UNFIT_MARK}bytes that are no text"
    if len(texts) > 1:
        return as_json(texts)
    # A member is a file, which may well hold a number, and whose last line break is no part of it.
    return as_typed([texts[0].removesuffix("\n")])[0] if is_member else TEXT_MARK + texts[0]


class ForeignValues:
    """One sample's cells by their keys. A key of its .json member counts as one of its own."""

    def __init__(self, data: mmap.mmap, record: ForeignRecord) -> None:
        self._data, self._record = data, record
        self._inside: dict[str, Any] | None = None  # if the .json member is an object
        self.is_damaged = False  # it is no JSON
        match record.fields.get(JSON_MEMBER) if record.key else None:
            case [slice() as place]:
                try:
                    inside = JSON.decode(data[place].decode("utf-8-sig"))
                    self._inside = inside if isinstance(inside, dict) else None
                except ValueError, RecursionError:
                    self.is_damaged = True

    @property
    def keys(self) -> list[str]:
        is_opened = self._inside is not None or self.is_damaged
        return [*(key for key in self._record.fields if key != JSON_MEMBER or not is_opened), *(self._inside or ())]

    def is_inside(self, key: str) -> bool:
        return key in (self._inside or ()) and key not in self._record.fields

    def cell(self, key: str) -> str:
        fields = self._record.fields
        if any(isinstance(value, float) for value in fields.get(key, ())[:1]) and f"{key}/text" in fields:
            exact = _cell(self._data, fields[f"{key}/text"], is_member=True)  # as shardkit writes it
            if _IS_NUMBERS.fullmatch(exact):
                return exact
        if key in fields:
            return _cell(self._data, fields[key], is_member=bool(self._record.key))
        return f"{UNFIT_MARK}a damaged .json member" if self.is_damaged else cell_of((self._inside or {}).get(key))
