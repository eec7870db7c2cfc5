"""From a path as a manifest spells it to the file that it means."""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardkit.redaction import redact_image
from shardkit.runtime.arrays import Array, any_has, by_group, pick
from shardkit.storage.survey import normalised


def file_names(paths: Sequence[str], prefix: str | None = None) -> list[str]:
    """Turn paths into names in their root, less a prefix from another machine."""
    names = [path.replace("\\", "/") for path in paths] if any_has(paths, "\\") else list(paths)
    if prefix:
        folder = prefix.replace("\\", "/").removesuffix("/") + "/"
        names = [name.removeprefix(folder) for name in names]
    return names


def canonical(paths: list[str], root: str | None = None, drop_prefix: str | None = None) -> list[str]:
    """Spell paths in one way: without a signature, and from the root if they are under it."""
    names = file_names(paths, drop_prefix)
    if any_has(names, "://"):
        names = list(map(redact_image, names))
    if root is not None and any_has(names, folder := root.rstrip("/") + "/"):
        names = [name.removeprefix(folder) for name in names]
    if not all(map(str.isascii, names)):
        names = [unicodedata.normalize("NFC", name) for name in names]
    return normalised(names)


class RecordedRoot(NamedTuple):
    """The root of a dataset's rows, from one row on."""

    first_row: int
    root: str
    drop_prefix: str | None

    def relative(self, paths: list[str]) -> list[str]:
        return canonical(paths, self.root, self.drop_prefix)

    def absolute(self, paths: list[str]) -> list[str]:
        """Return whole addresses, which are equal for the same file."""
        top = (os.path.realpath(self.root) if self.root.startswith("/") else self.root).rstrip("/") + "/"
        addresses = []
        for name in self.relative(paths):
            if "://" in name:
                addresses.append(name)
            elif name.startswith(("/", "../")):
                addresses.append(posixpath.normpath(posixpath.join(top, name)))
            else:
                addresses.append(top + name)
        return addresses


def by_root(
    spell: Callable[[RecordedRoot, list[str]], list[str]], roots: Sequence[RecordedRoot], rows: Array, paths: list[str]
) -> list[str]:
    """Apply `RecordedRoot.relative` or `RecordedRoot.absolute` to the paths of some rows, each by its own root."""
    if not paths:
        return []
    which = np.searchsorted([root.first_row for root in roots], rows, "right") - 1
    if which.min() == which.max():
        return spell(roots[which[0]], paths)
    return by_group(which, lambda root, own: spell(roots[root], pick(paths, own.tolist())))
