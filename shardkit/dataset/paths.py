"""From a path as a manifest spells it to the file that it means."""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardkit.redaction import redact, redact_image
from shardkit.runtime.arrays import Array, any_has, by_group, pick
from shardkit.storage.survey import normalised

_FOLDERS_REMEMBERED, _MAX_DEPTH = 100_000, 100


def file_names(paths: Sequence[str], prefix: str | None = None) -> list[str]:
    """Turn paths into names in their root, less a prefix from another machine."""
    names = [path.replace("\\", "/") for path in paths] if any_has(paths, "\\") else list(paths)
    if prefix:
        folder = prefix.replace("\\", "/").removesuffix("/") + "/"
        names = [name.removeprefix(folder) for name in names]
    return names


def canonical(paths: list[str], root: str | None = None, drop_prefix: str | None = None) -> list[str]:
    """Spell paths in one way: without a signature, and from the root if they are under it."""
    names = file_names(paths)
    if any_has(names, ":"):
        names = list(map(redact_image, names))
    names = file_names(names, drop_prefix and redact(drop_prefix))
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
    real_root: str | None = None  # where a link in the root led when the rows were read

    @classmethod
    def of(cls, first_row: int, root: str, drop_prefix: str | None) -> RecordedRoot:
        real_root = os.path.realpath(root) if root.startswith("/") else root
        return cls(first_row, root, drop_prefix and redact(drop_prefix), None if real_root == root else real_root)


class Roots:
    """Spells the paths of rows, each by its own root."""

    def __init__(self, roots: Sequence[RecordedRoot]) -> None:
        self._roots = roots
        self._real_folder = lru_cache(_FOLDERS_REMEMBERED)(self._without_links)

    def _without_links(self, folder: str) -> str:
        """As `os.path.realpath`, which would ask again about each of the folders above."""
        if not folder or folder.count("/") > _MAX_DEPTH:
            return folder
        above, _, name = folder.rpartition("/")
        path = f"{self._real_folder(above)}/{name}"
        return os.path.realpath(path).rstrip("/") if os.path.islink(path) else path

    def _relative(self, root: RecordedRoot, paths: list[str]) -> list[str]:
        return canonical(paths, root.root, root.drop_prefix)

    def _absolute(self, root: RecordedRoot, paths: list[str]) -> list[str]:
        top, is_local = (root.real_root or root.root).rstrip("/"), root.root.startswith("/")
        top = (self._real_folder(top) if is_local else top) + "/"
        addresses = []
        for name in self._relative(root, paths):
            if "://" in name:
                addresses.append(name)
            elif name.startswith(("/", "../")):
                folder, _, file = posixpath.normpath(posixpath.join(top, name)).rpartition("/")
                addresses.append(f"{self._real_folder(folder) if is_local else folder}/{file}")
            else:
                addresses.append(top + name)
        return addresses

    def _by_root(
        self, spell: Callable[[RecordedRoot, list[str]], list[str]], rows: Array, paths: list[str]
    ) -> list[str]:
        if not paths:
            return []
        which = np.searchsorted([root.first_row for root in self._roots], rows, "right") - 1
        if which.min() == which.max():
            return spell(self._roots[which[0]], paths)
        return by_group(which, lambda root, own: spell(self._roots[root], pick(paths, own.tolist())))

    def relative(self, rows: Array, paths: list[str]) -> list[str]:
        """Return paths from their roots, which stay the same when a root moves."""
        return self._by_root(self._relative, rows, paths)

    def absolute(self, rows: Array, paths: list[str]) -> list[str]:
        """Return whole addresses, which are the same under every name of a root."""
        return self._by_root(self._absolute, rows, paths)
