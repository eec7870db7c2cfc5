"""One character may have several spellings in Unicode: "é" is one code point, or an "e" and a combining accent."""

import unicodedata
from collections import deque
from collections.abc import Container
from typing import Literal

Form = Literal["NFC", "NFD", "NFKC", "NFKD"]
FORMS = ("NFC", "NFD", "NFKC", "NFKD")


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


def has_one_spelling(text: str) -> bool:
    return text.isascii() or (unicodedata.is_normalized("NFD", text) and unicodedata.is_normalized("NFC", text))


def spelled_with(text: str, known: Container[str]) -> str:
    """Spell a text so that it has as many known characters as it can. Its equivalent spellings give the same result."""
    pieces = []
    for character in unicodedata.normalize("NFC", text):
        parts = character if character in known else unicodedata.normalize("NFD", character)
        pieces.append(parts if all(part in known for part in parts) else character)
    return "".join(pieces)
