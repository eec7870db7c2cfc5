"""The values that a sample of a foreign shard has beside its image: in features, in members and in a .json member."""

import mmap
from contextlib import suppress

from shardkit.formats.foreign import ForeignRecord, Value
from shardkit.formats.webdataset import JSON_MEMBER
from shardkit.schema.cells import JSON, TEXT_MARK, UNFIT_MARK, as_json, as_typed, cell_of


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
        self._data, self._record, self._inside = data, record, {}
        match record.fields.get(JSON_MEMBER) if record.key else None:
            case [slice() as place]:
                with suppress(ValueError, RecursionError):
                    if isinstance(inside := JSON.decode(data[place].decode()), dict):
                        self._inside = inside

    @property
    def keys(self) -> list[str]:
        return [*(key for key in self._record.fields if key != JSON_MEMBER or not self._inside), *self._inside]

    def is_inside(self, key: str) -> bool:
        return key in self._inside and key not in self._record.fields

    def cell(self, key: str) -> str:
        if key in self._record.fields:
            return _cell(self._data, self._record.fields[key], is_member=bool(self._record.key))
        return cell_of(self._inside.get(key))
