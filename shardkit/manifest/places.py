"""From a path as a manifest spells it to the file that it means."""

import os
import posixpath
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardkit.arrays import Array, by_group, pick
from shardkit.catalog import Index
from shardkit.storage.survey import normalised
from shardkit.text import redact_image


def file_names(paths: Sequence[str] | Sequence[bytes], prefix: str | None = None) -> list[str]:
    """Turn paths into names in their root, less a prefix from another machine."""
    if not paths:
        return []
    joined = b"\0".join(paths).decode() if isinstance(paths[0], bytes) else "\0".join(paths)  # type: ignore[arg-type]
    joined = "\0" + joined.replace("\\", "/")
    if prefix:
        joined = joined.replace("\0" + prefix.replace("\\", "/").removesuffix("/") + "/", "\0")
    return joined.split("\0")[1:]


class Origin(NamedTuple):
    """The root of a dataset's rows, from one row on."""

    first_row: int
    root: str
    drop_prefix: str | None

    def below(self, paths: list[str]) -> list[str]:
        """Return paths spelled in one way: from the root if they are under it, and without a signature."""
        names = file_names(paths, self.drop_prefix)
        joined = "\0" + "\0".join(names)
        if "://" in joined:
            joined = "\0" + "\0".join(map(redact_image, names))
        joined = unicodedata.normalize("NFC", joined.replace("\0" + self.root.rstrip("/") + "/", "\0"))
        return normalised(joined.split("\0")[1:]) if paths else []

    def located(self, paths: list[str]) -> list[str]:
        """Return whole addresses, which are equal for the same file."""
        names = self.below(paths)
        top = (os.path.realpath(self.root) if self.root[:1] == "/" else self.root).rstrip("/") + "/"
        joined = "\0" + "\0".join(names)
        if "\0/" not in joined and "\0../" not in joined and "://" not in joined:
            return list(map(top.__add__, names))
        return [name if "://" in name else posixpath.normpath(posixpath.join(top, name)) for name in names]


def tidied(paths: list[str]) -> list[str]:
    """Spell paths in one way, whatever their root."""
    return Origin(0, "\0", None).below(paths)


def origins_of(index: Index) -> list[Origin]:
    return sorted({Origin(*origin) for run in index.runs for origin in run.roots}, key=lambda origin: origin[:2])


def spell(origins: Sequence[Origin], rows: Array, paths: list[str], is_whole: bool) -> list[str]:
    """Return the paths of some rows as `Origin.below` or `Origin.located` does, each by its own origin."""
    convert = Origin.located if is_whole else Origin.below
    which = np.searchsorted([origin.first_row for origin in origins], rows, "right") - 1
    if not paths:
        return []
    if which.min() == which.max():
        return convert(origins[which[0]], paths)
    return by_group(which, lambda origin, own: convert(origins[origin], pick(paths, own.tolist())))
