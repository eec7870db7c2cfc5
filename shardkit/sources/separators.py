"""Labels that are spelled as characters with a separator between them, as in `n o r t h <space> g a t e`."""

import re
import unicodedata
from collections.abc import Sequence

from shardkit.errors import Fault
from shardkit.runtime.arrays import any_has
from shardkit.schema.block import Block

SPACE_TOKEN = re.compile(r"<(?:space|sp)>|\{space\}|\[space\]", re.IGNORECASE)
_USUAL = " |,"
_LATEX = re.compile(r"\\[A-Za-z{}]|[_^] \{ ")
_STAND_IN = "\0"  # for a space while the label is taken apart; no label has one


def _is_character(token: str) -> bool:
    """A letter may have its accents after it."""
    return all(unicodedata.category(mark).startswith("M") for mark in token[1:])


def _joined(label: str, separator: str) -> str | None:
    """Return a label without its separators, or None if it has more than a character between two."""
    label = SPACE_TOKEN.sub(_STAND_IN, label)
    label = label.strip(" ") if separator == " " else label
    characters = label[:: len(separator) + 1]
    if separator.join(characters) != label:
        # The separator itself is a character where it comes three times, and two spaces part two words.
        words = re.split(" {2,3}" if separator == " " else re.escape(separator * 3), label)
        tokens = [word.split(separator) for word in words]
        if not all(_is_character(token) for word in tokens for token in word):
            return None
        characters = separator.join(map("".join, tokens))
    return characters.replace(_STAND_IN, " ")


def join_characters(block: Block, separator: str) -> None:
    joined = [_joined(label, separator) for label in block.labels]
    block.reject([at for at, label in enumerate(joined) if label is None], Fault.BAD_LABEL)
    block.labels[:] = [label or "" for label in joined]


def likely_separator(labels: Sequence[str]) -> str | None:
    """Return what stands between the characters of nearly all these labels. Tokenised LaTeX is plain text."""
    if any(map(_LATEX.search, labels)):
        return None
    for separator in _USUAL:
        spelled = [label for label in labels if _joined(label, separator) is not None]
        has_token = any(map(SPACE_TOKEN.search, spelled))
        is_long = any(label.strip(separator).count(separator) > 1 for label in spelled)
        is_telling = is_long or (has_token and any_has(spelled, separator))
        if is_telling and len(spelled) > (0.5 if has_token else 0.8) * len(labels):
            return separator
    return None
