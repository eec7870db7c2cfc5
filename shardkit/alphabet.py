"""Characters to ids and back, for CTC."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardkit.ctc import collapse, likelihoods
from shardkit.errors import LabelError, UsageError
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import excerpt
from shardkit.runtime.validation import one_of
from shardkit.storage import Location, connect_parent


def _array(values: Any) -> Array:
    """Take a list, an array or a tensor of any framework, on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16
    return np.asarray(values)


def _ids(values: Any) -> list[int]:
    array = _array(values)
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

    def _holds_ids(self, frames: Array, has_lengths: bool) -> bool:
        """Tell ids from scores, which a quantised model gives as whole numbers too."""
        if frames.ndim != 2:
            return frames.ndim == 1
        if frames.dtype.kind not in "iu" or frames.shape[1] != len(self):
            return frames.dtype.kind in "iu"
        could_be_ids = frames.itemsize > 1 and frames.min(initial=0) >= -1 and frames.max(initial=0) < len(self)
        is_one_hot = frames.min(initial=0) == 0 and (frames.sum(axis=1) == 1).all()
        if could_be_ids and not is_one_hot and not has_lengths:
            raise UsageError(
                f"whole numbers of shape {frames.shape} may be a batch's ids or one sample's scores, as the alphabet "
                f"has {len(self)} classes. Give lengths= with ids, or give scores as floats."
            )
        return bool(could_be_ids and has_lengths)

    def decode_ctc(self, frames: Any, lengths: Any = None, *, confidence: bool = False) -> Any:
        """Decode greedily. One sample gives a text, and a batch a list of them.

        `frames` holds scores of shape (steps, classes) or the best id of each step, with the batch first if there is
        one. `lengths` are the steps that count for each sample. With `confidence`, the result is a pair: the text, and
        the probability that the scores give to it. They may be logits, log-probabilities or probabilities.
        """
        array = _array(frames)
        holds_ids = self._holds_ids(array, has_lengths=np.ndim(_array(lengths)) == 1)
        if holds_ids and array.size and array.dtype.kind not in "iu":
            raise UsageError(f"expected one sequence of ids; got {array.dtype} values of shape {array.shape}")
        if not holds_ids and (array.ndim not in (2, 3) or array.shape[-1] != len(self)):
            raise UsageError(
                f"expected scores of shape (steps, {len(self)}) or (batch, steps, {len(self)}); got {array.shape}"
            )
        if holds_ids and confidence:
            raise UsageError("a confidence needs the scores, not their best ids")
        is_batch = array.ndim == (2 if holds_ids else 3)
        batch = array if is_batch else array[None]
        count, steps = batch.shape[:2]
        limits = np.full(count, steps) if lengths is None else _array(lengths).reshape(-1)
        if len(limits) != count or limits.dtype.kind not in "iu" or ((limits < 0) | (limits > steps)).any():
            raise UsageError(
                f"lengths needs a whole number from 0 to {steps} for each of {count} samples. "
                f"The batch comes first in the frames, which have the shape {array.shape}."
            )
        labels = collapse(batch if holds_ids else batch.argmax(axis=2), limits, self.blank_id)
        texts = list(map(self.decode, labels))
        if not confidence:
            return texts if is_batch else texts[0]
        confidences = likelihoods(batch, limits, labels, self.blank_id)
        return (texts, confidences) if is_batch else (texts[0], float(confidences[0]))

    def save(self, file: Location) -> None:
        folder, name = connect_parent(file)
        text = json.dumps({"characters": self.characters, "blank": self.blank}, ensure_ascii=False)
        with folder.create_loose(name) as saved:
            saved.write(text.encode() + b"\n")

    @classmethod
    def load(cls, file: Location) -> Alphabet:
        folder, name = connect_parent(file)
        try:
            return cls(**json.loads(folder.get(name) or b""))
        except ValueError, TypeError:
            raise LabelError(f"{folder.locate(name)} is missing, or was not written by Alphabet.save") from None
