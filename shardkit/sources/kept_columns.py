"""`--keep-columns`: which columns are kept, and as what. The command line loads this, so it loads nothing heavy."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from shardkit.errors import UsageError
from shardkit.schema import FIELD_TYPES
from shardkit.schema.column_names import is_same_column, stored_name

KeepColumns = str | Sequence[str | int] | Mapping[str, str | None] | None


def _pairs(given: KeepColumns) -> Iterable[tuple[str, str | None]]:
    if isinstance(given, Mapping):
        yield from ((name, getattr(own, "__name__", own)) for name, own in given.items())  # as for int and float
        return
    # In a list, a name may hold commas.
    for piece in map(str, given) if isinstance(given, list | tuple) else str(given).split(","):
        name, colon, type_name = piece.rpartition(":")
        yield (name.strip(), type_name.strip().lower() or None) if colon else (piece.strip(), None)


class KeptColumns(NamedTuple):
    types: Mapping[str, str | None] = MappingProxyType({})  # by stored name; None where the rows are to tell
    keeps_all: bool = False  # and so the columns that are not named too
    may_lack: bool = False  # a manifest that lacks one has missing values there
    is_given: bool = False
    known: Sequence[str] = ()  # a dataset's names, which `all` gives to headings in another letter case too

    @classmethod
    def parse(cls, given: KeepColumns, may_lack: bool = False) -> KeptColumns:
        if given is None or given == "none":
            return cls(may_lack=may_lack, is_given=given is not None)
        if isinstance(given, bool):
            raise UsageError(f"keep_columns takes names, 'all' or 'none'; got {given}")
        types: dict[str, str | None] = {}
        keeps_all = False
        for heading, type_name in _pairs(given):
            if type_name not in (None, *FIELD_TYPES) or not heading:
                raise UsageError(
                    f"--keep-columns takes names, each with a type or without, as in writer,score:float. The types "
                    f"are {', '.join(FIELD_TYPES)}. A name with a colon in it needs one more at its end. Got {given!r}"
                )
            if heading == "all" and not type_name:
                keeps_all = True
            elif any(is_same_column(heading, other) for other in types):
                raise UsageError(f"--keep-columns names {heading!r} twice")
            else:
                types[stored_name(heading, type_name)] = type_name
        return cls(types, keeps_all, may_lack, is_given=True)

    def __bool__(self) -> bool:
        return bool(self.types) or self.keeps_all

    def name_of(self, heading: str) -> str | None:
        """Return the name under which a column is kept by name, if it is."""
        return next((name for name in self.types if is_same_column(name, heading)), None)

    def name_for(self, heading: str) -> str:
        """Return the name for a column that `all` keeps."""
        return next((name for name in self.known if is_same_column(name, heading)), stored_name(heading))

    def with_names(self, names: Iterable[str]) -> KeptColumns:
        """Keep some more columns. Where one is kept already in another letter case, it gets this spelling."""
        types = dict(self.types)
        for name in names:
            own = self.name_of(name)
            types[name] = types.pop(own, None) if own and own != name else types.get(name)
        return self._replace(types=types)
