"""The alphabet or class names that all splits of a dataset share."""

from dataclasses import replace

from shardkit.errors import OutputError
from shardkit.index import Index
from shardkit.manifest.labels import Census, are_class_ids


def _grown(known: list[str], found: set[str]) -> list[str]:
    return known + sorted(found.difference(known))


def _kind(index: Index) -> str:
    return "text" if index.labels == "text" else "class ids" if index.classes is None else "class names"


def extended(base: Index | None, labels: str, censuses: list[Census]) -> Index:
    """Return `base` with a run's new characters or classes at the end, so that no id changes."""
    names = set[str]().union(*(census.classes for census in censuses))
    are_names = labels == "class-names" or (labels == "class" and base and base.classes is not None)
    own = Index("text" if labels == "text" else "class", classes=[] if are_names or not are_class_ids(names) else None)
    base = base or own
    if _kind(base) != _kind(own):
        raise OutputError(
            f"the dataset's other splits are labelled with {_kind(base)}, and this run with {_kind(own)}. "
            "Give the same --labels, or write to another folder."
        )
    alphabet = _grown(base.alphabet, set[str]().union(*(census.characters for census in censuses)))
    return replace(base, alphabet=alphabet, classes=None if base.classes is None else _grown(base.classes, names))
