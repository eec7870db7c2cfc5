"""The alphabet or class names that all splits of a dataset share."""

from dataclasses import replace

from shardkit.catalog import Index
from shardkit.errors import ManifestError, OutputError, UsageError
from shardkit.manifest import Manifest
from shardkit.manifest.codes import Charset
from shardkit.manifest.labels import CLASS_ID, are_class_ids


def grown(known: list[str], found: set[str]) -> list[str]:
    return known + sorted(found.difference(known))


def _kind(index: Index) -> str:
    return {"text": "text", "mask": "masks"}.get(index.labels, "class ids" if index.classes is None else "class names")


def starting_from(base: Index | None, sources: list[Manifest], charset: Charset | None) -> Index | None:
    """Return the index whose ids a run must keep: its dataset's, a charset's, or those of a dataset that it copies."""
    if charset is None:
        copied = (replace(source.stored.index, splits={}, runs=[]) for source in sources if source.stored)
        return base or next(copied, None)
    own = Index("text", list(charset.characters), "last" if charset.first_id == 0 else "first", is_closed=True)
    if base is None:
        return own
    shorter, longer = sorted([base.alphabet, own.alphabet], key=len)
    is_same = shorter == longer[: len(shorter)] and (base.blank == own.blank == "first" or shorter == longer)
    if base.labels != "text" or not is_same or base.blank != own.blank:
        raise OutputError(
            f"{charset.name} numbers characters otherwise than the dataset does, and an id never changes. "
            "Give the charset that the dataset was written with, or write to another folder."
        )
    return replace(base, alphabet=longer, is_closed=True)


def extended(start: Index | None, sources: list[Manifest]) -> Index:
    """Return `start` with a run's new characters or classes at the end, so that no id changes."""
    censuses = [source.census for source in sources]
    for source in sources:
        if source.census.stored != censuses[0].stored:
            raise ManifestError(
                f"{sources[0].name} is labelled with {censuses[0].stored}, and {source.name} with "
                f"{source.census.stored}. A dataset has one kind of label; give --labels."
            )
    labels, names = censuses[0].stored, set[str]().union(*(census.classes for census in censuses))
    known = start.classes if start else None
    for source in sources if known is not None else ():
        numbers = sorted(name for name in source.census.classes.difference(known or ()) if CLASS_ID.fullmatch(name))
        if numbers and source.census.kind != "class-names":
            raise ManifestError(
                f"{source.name} has the class {numbers[0]}, which looks like an id, and the dataset's classes have "
                "names. Give their names or, if this is a new class's name, --labels class-names."
            )
    are_names = any(census.kind == "class-names" for census in censuses) or known is not None
    own = Index(labels, classes=[] if labels == "class" and (are_names or not are_class_ids(names)) else None)
    start = start or own
    if _kind(start) != _kind(own):
        raise OutputError(
            f"the dataset's other splits are labelled with {_kind(start)}, and this run with {_kind(own)}. "
            "Give the same --labels, or write to another folder."
        )
    alphabet = grown(start.alphabet, set[str]().union(*(census.characters for census in censuses)))
    if start.blank == "last" and alphabet != start.alphabet:
        raise UsageError("this charset has the blank last, so a new character would change its id; it cannot grow")
    return replace(start, alphabet=alphabet, classes=None if start.classes is None else grown(start.classes, names))
