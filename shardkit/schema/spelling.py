"""One character may have several spellings in Unicode: "é" is one code point, or an "e" and a combining accent."""

import unicodedata
from collections import deque
from itertools import pairwise
from typing import Literal

Form = Literal["NFC", "NFD", "NFKC", "NFKD"]
FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_MOST_PARTS = 4  # that one character has


def _may_join(character: str) -> bool:
    """Say whether a character may merge with the one before it: a mark, or a Korean vowel or final consonant."""
    return unicodedata.category(character).startswith("M") or "\u1161" <= character <= "\u11c2"


def normalised_characters(characters: str, form: Form) -> str:
    """Return all that texts of some characters may hold in a normal form. Further characters only add to its end."""
    found, joining = dict[str, None](), list[str]()
    for character in characters:
        waiting = deque(unicodedata.normalize(form, character))
        while waiting:
            if (new := waiting.popleft()) in found:
                continue
            found[new] = None
            pairs = [new + mark for mark in joining]
            if _may_join(new):
                joining.append(new)
                pairs += [old + new for old in found]
            for pair in pairs:
                if (merged := unicodedata.normalize(form, pair)) != pair:
                    waiting.extend(merged)
    return "".join(found)


def _letters(text: str) -> list[str]:
    """Split a text into letters, each with its marks."""
    starts = [at for at, character in enumerate(text) if not at or not _may_join(character)]
    return [text[start:stop] for start, stop in pairwise([*starts, len(text)])]


class Speller:
    """Spells letters with known characters, where an equivalent spelling has only those."""

    def __init__(self, known: set[str]) -> None:
        self._known = known
        self._by_parts = {unicodedata.normalize("NFD", character): character for character in sorted(known)}
        self._knows_only_usual_spellings = unicodedata.is_normalized("NFC", "\0".join(known))

    def _letter(self, letter: str) -> str:
        if self._known.issuperset(letter):
            return letter
        parts = unicodedata.normalize("NFD", letter)
        for joined in range(min(len(parts), _MOST_PARTS), 0, -1):
            if parts[:joined] in self._by_parts and self._known.issuperset(parts[joined:]):
                return self._by_parts[parts[:joined]] + parts[joined:]
        return unicodedata.normalize("NFC", letter)  # so that all of its spellings lose the same

    def _text(self, text: str) -> str:
        if text.isascii() or self._known.issuperset(text):
            return text
        return "".join(map(self._letter, _letters(text)))

    def spell(self, texts: list[str]) -> list[str]:
        whole = "\0".join(texts)
        has_one_spelling = unicodedata.is_normalized("NFD", whole) and unicodedata.is_normalized("NFC", whole)
        return texts if has_one_spelling and self._knows_only_usual_spellings else list(map(self._text, texts))
