"""Classes and their ids, in a label and in a column."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from shardkit.errors import ManifestError
from shardkit.runtime.display import excerpt
from shardkit.schema.field import Field, LabelStats, with_new_ids
from shardkit.schema.sidecar import Sidecar


@dataclass(frozen=True)
class FieldOfClasses(Field):
    counted_noun = "classes"

    names: tuple[str, ...] | None = None  # by id; None where the values are the ids themselves

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Self:
        return cls(names=None if keys["classes"] is None else tuple(keys["classes"]))

    def to_index(self) -> dict[str, Any]:
        return {"classes": self.classes}

    @property
    def description(self) -> str:
        return "class ids" if self.names is None else "class names"

    @property
    def classes(self) -> list[str] | None:
        return None if self.names is None else list(self.names)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names or ())}

    def grown(self, values: set[str]) -> Self:
        return self if self.names is None else replace(self, names=tuple(with_new_ids(self.names, values)))

    @classmethod
    def unified(cls, mixed: list[Self]) -> list[Self]:
        if mixed[0].names is None:
            return mixed
        names = tuple(dict.fromkeys(name for one in mixed for name in one.names or ()))
        return [replace(one, names=names) for one in mixed]

    def without_ids(self, sidecar: Sidecar) -> set[str]:
        return set() if self.names is None else self.count(sidecar).keys() - self._ids.keys()


def refuse_two_spellings(stats: list[LabelStats], stored: list[str], advice: str) -> None:
    """Refuse a new class that differs from another only as `Red_Fox` does from `red fox`."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold())

    known = {plain(name): name for name in stored}
    for one in stats:
        for name in sorted(one.values.difference(stored)):
            other = known.setdefault(plain(name), name)
            are_letters = len(name) == 1 and other in one.values  # as in a set of handwritten characters
            if other != name and one.is_typed and not one.are_names and not are_letters:
                owner = "the dataset has" if other in stored else "there is also"
                raise ManifestError(
                    f"{one.manifest} has the class {excerpt(name)}, and {owner} {excerpt(other)}. Spell them alike "
                    f"or, if they are two classes, {advice}."
                )
