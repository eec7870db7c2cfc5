"""Characters to ids and back, for CTC."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardkit.errors import LabelError, UsageError
from shardkit.runtime.display import excerpt
from shardkit.runtime.validation import one_of
from shardkit.storage import Location, connect_parent


def _ids(values: Any) -> list[int]:
    """Take a list, an array or a tensor of any framework."""
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"expected one sequence of ids; got {array.dtype} values of shape {array.shape}")
    listed: list[int] = array.tolist()
    return listed


@dataclass(frozen=True, init=False)
class Alphabet:
    """Numbers characters in the order given. With `blank="first"` the blank is 0 and they start at 1.

    A repeated character keeps both ids, and is encoded as the first.
    """

    characters: str
    blank: str

    def __init__(self, characters: Iterable[str], blank: str = "first") -> None:
        one_of("blank", blank, ("first", "last"))
        if isinstance(characters, set | frozenset):
            raise UsageError("an alphabet needs its characters in a fixed order; sort the set first")
        listed = list(characters)
        for entry in listed:
            if not isinstance(entry, str) or len(entry) != 1:
                raise UsageError(
                    f"each entry of an alphabet is one character, and the blank is left out; got {entry!r}"
                )
        object.__setattr__(self, "characters", "".join(listed))
        object.__setattr__(self, "blank", blank)

    def __len__(self) -> int:
        """The size of a model's output layer: the characters and the blank."""
        return len(self.characters) + 1

    def __contains__(self, character: object) -> bool:
        return character in self.ids

    @property
    def blank_id(self) -> int:
        return 0 if self.blank == "first" else len(self.characters)

    @property
    def first_id(self) -> int:
        return 1 if self.blank == "first" else 0

    @cached_property
    def ids(self) -> dict[str, int]:
        numbered = list(enumerate(self.characters, self.first_id))
        return {character: number for number, character in reversed(numbered)}

    def encode(self, text: str) -> list[int]:
        try:
            return [self.ids[character] for character in text]
        except KeyError as error:
            raise LabelError(f"{error.args[0]!r} in {excerpt(text)} is not in the alphabet") from None

    def decode(self, ids: Any) -> str:
        """Return the text of a label. Blanks are dropped, and so is the -1 that TensorFlow's decoders pad with."""
        kept = [number for number in _ids(ids) if number not in (self.blank_id, -1)]
        if kept and not 0 <= min(kept) <= max(kept) < len(self):
            raise LabelError(f"the ids run from {min(kept)} to {max(kept)}, but the alphabet has {len(self)}")
        return "".join(self.characters[number - self.first_id] for number in kept)

    def decode_ctc(self, frames: Any) -> str:
        """Decode one sample greedily, from its best id at each time step or from scores of shape (steps, classes)."""
        array = np.asarray(frames.tolist() if hasattr(frames, "tolist") else frames)
        if array.ndim == 2:
            if array.shape[1] != len(self):
                raise UsageError(f"expected scores of shape (steps, {len(self)}); got {array.shape}")
            array = array.argmax(axis=1)
        best = _ids(array)
        return self.decode([number for at, number in enumerate(best) if not at or number != best[at - 1]])

    def save(self, file: Location) -> None:
        folder, name = connect_parent(file)
        text = json.dumps({"characters": self.characters, "blank": self.blank}, ensure_ascii=False)
        with folder.create_loose(name) as saved:
            saved.write(text.encode() + b"\n")

    @classmethod
    def load(cls, file: Location) -> "Alphabet":
        folder, name = connect_parent(file)
        try:
            return cls(**json.loads(folder.get(name) or b""))
        except (ValueError, TypeError):
            raise LabelError(f"{folder.locate(name)} is missing, or was not written by Alphabet.save") from None
