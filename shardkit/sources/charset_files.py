"""The ways in which a charset or a lexicon is saved: lines, one line, a table with ids, or JSON."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shardkit.errors import ManifestError
from shardkit.runtime.display import excerpt
from shardkit.sources.readers.lines import decode_whole, with_lf
from shardkit.storage import Location, StorageOptions, connect_parent

_JSON_START = re.compile(r"""\s*[\[{]\s*(?:"[^\n]*"|'[^\n]*'|[0-9]+)\s*[,:\]]""")
_ID = re.compile(r"[0-9]{1,7}")
_ON_ONE_LINE = re.compile(r"<(?i:space|blank|unk|pad|ctc)>|.", re.DOTALL)
_NOT_IN_A_LINE = re.compile("[\n\0\ud800-\udfff]")
_SPARE_IDS = 10  # that a table may leave out, beyond as many as it has

Pairs = Sequence[tuple[Any, Any]]  # each an id and an entry


class Entries(NamedTuple):
    """What a file lists, in order. None stands for an id that it leaves out."""

    texts: list[str | None]
    first_id: int | None = None  # where the file gives the ids


def read_text(location: Location, encoding: str, options: StorageOptions) -> tuple[str, str]:
    """Return a file's name, and its lines. Every line counts, blank or not."""
    folder, file = connect_parent(location, options)
    name = folder.locate(file)
    if (data := folder.get(file)) is None:
        raise ManifestError(f"{name}: no such file")
    text = "".join(with_lf(iter([decode_whole(data, name, encoding, "--charset-encoding")]))).rstrip("\n")
    if not text:
        raise ManifestError(f"{name} is empty. It needs one entry a line.")
    return name, text


def _numbered(name: str, *readings: Pairs) -> Entries | None:
    """Return the entries by the one reading that gives each of them an id, if there is one."""
    valid = [
        sorted((int(number), entry) for number, entry in pairs)
        for pairs in readings
        if pairs and all(_ID.fullmatch(str(number)) and isinstance(entry, str) for number, entry in pairs)
    ]
    if not valid:
        return None
    # With digits alone, both columns could be the ids. Only they can have two digits.
    valid = [pairs for pairs in valid if all(len(entry) == 1 for _, entry in pairs)] or valid
    if any(pairs != valid[0] for pairs in valid):
        raise ManifestError(f"{name} has digits alone, so either side could be the ids. Save one character a line.")
    by_id = dict(valid[0])
    if len(by_id) < len(valid[0]) or max(by_id) > 2 * len(by_id) + _SPARE_IDS:
        raise ManifestError(
            f"{name} has a number for each entry, but those are no ids, which would count up from 0 or 1 without "
            "repeats. Save one entry a line, in the order of their ids."
        )
    first_id = min(*by_id, 1)
    return Entries([by_id.get(number) for number in range(first_id, max(by_id) + 1)], first_id)


def from_json(name: str, text: str) -> Entries | None:
    """Read a JSON list, or a map either way round. Return None if the file is no JSON."""
    value = None
    if text.lstrip().startswith(("[", "{")) or name.endswith(".json"):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
    match value:
        case str() if value:
            return Entries(list(value))
        case [_, *_] if all(isinstance(entry, str) for entry in value):
            return Entries(list(value))
        case {"characters": str(characters), "blank": "first" | "last" as blank}:  # from `Alphabet.save`
            return Entries(list(characters), int(blank == "first"))
        case dict() if entries := _numbered(name, list(value.items()), [(b, a) for a, b in value.items()]):
            return entries
    if _JSON_START.match(text) or name.endswith(".json"):
        raise ManifestError(
            f"{name} looks like JSON, but is no valid list of texts, nor a map between those and their ids. "
            "Save it as one of these, or with one entry a line."
        )
    return None


def from_table(name: str, lines: list[str], separators: str) -> Entries | None:
    """Read lines with an entry and its id, in either order. Return None if they are not all such."""
    filled = list(filter(str.strip, lines))
    id_first = re.compile(rf"(?P<id>{_ID.pattern})[{separators}](?P<entry>.*?\S|.?) *")
    id_last = re.compile(rf"(?P<entry>.+?)[{separators}] *+(?P<id>{_ID.pattern}) *")
    matches = ([pattern.fullmatch(line) for line in filled] for pattern in (id_first, id_last))
    return _numbered(name, *([(one["id"], one["entry"]) for one in found if one] for found in matches if all(found)))


def charset_entries(name: str, text: str) -> Entries:
    lines = text.split("\n")
    if len(lines) > 1 and max(map(len, lines)) <= 1:
        return Entries(list(lines))
    if entries := from_json(name, text):
        return entries
    if len(lines) > 1:
        return from_table(name, lines, "\t ,") or Entries(list(lines))
    characters = _ON_ONE_LINE.findall(text)
    is_separated = len(characters) > 4 and set(characters[1::2]) in ({","}, {" "}, {"\t"})
    return Entries(characters[::2] if is_separated else characters)


def lexicon_entries(name: str, text: str) -> tuple[str, int | None]:
    """Return one label a line, and the number of the first if the file gives it. A label may hold spaces and digits."""
    entries = from_json(name, text)
    if entries is None and "\t" in text.partition("\n")[0]:
        entries = from_table(name, text.split("\n"), "\t")
    if entries is None:
        return text, None
    for number, entry in enumerate(entries.texts, entries.first_id or 0):
        if entry is None or _NOT_IN_A_LINE.search(entry):
            raise ManifestError(f"{name} has no plain label for the number {number}: {excerpt(entry or '')}. Mend it.")
    return "\n".join(entry or "" for entry in entries.texts), entries.first_id
