"""Find out where paths that do not resolve would."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from shardkit.dataset.paths import file_names
from shardkit.errors import StorageError
from shardkit.names import IMAGE_NAME
from shardkit.runtime.arrays import shared_start
from shardkit.runtime.display import printable
from shardkit.storage import Files, LocalStore, Store

_USUAL = ("images", "image", "imgs", "img", "data", "train", "val", "test")
_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".tif", ".bmp")
_TRIED, _SCANNED, _MAX_FOLDERS, _MAX_PREFIXES, _SHOWN = 12, 2000, 40, 12, 3


def a_few(names: Sequence[str]) -> list[str]:
    return list(names[:: len(names) // _TRIED + 1])


def count_present(files: Files, names: Sequence[str]) -> int:
    with suppress(StorageError):
        return sum(type(size) is int for _, size in files.stat(names))
    return 0


def _inside(folder: Store) -> list[Store]:
    names = list(_USUAL)
    with suppress(StorageError):
        if folder.is_local:  # a bucket's folder would have to be listed whole
            found = sorted(name for name in islice(folder.scan(), _SCANNED) if name[-1] == "/" and name[0] != ".")
            names = found[:_MAX_FOLDERS] + [name for name in names if os.path.isdir(f"{folder.url}/{name}")]
    return list(map(folder.sub, names))


def _folders(root: Store, home: Store) -> Iterator[Store]:
    """Yield the places to look in, nearest first."""
    near = [*_inside(root), *_inside(home)]
    yield from (root, home, *near)
    if home.is_local:
        beside = _inside(home.sub(".."))
        yield from (home.sub(".."), LocalStore("."), home.sub("../.."), root.sub(".."), *beside)
        yield from (inner for folder in near + beside for inner in _inside(folder))
    elif "/" in home.url.partition("://")[2].strip("/"):
        yield home.sub("..")


def _shown(folder: Store) -> str:
    relative = os.path.relpath(folder.url) if folder.is_local else ".."
    return str(folder) if relative.startswith("..") else relative + "/"


def _missing_extension(root: Files, names: list[str]) -> str | None:
    """Return the extension with which names that have none are found."""
    if any(map(IMAGE_NAME.search, names)):
        return None
    return next(
        (one for one in _EXTENSIONS if 2 * count_present(root, [name + one for name in names]) > len(names)), None
    )


def root_advice(root: Files, home: Store, paths: Sequence[str]) -> str:
    """Say which options make missing paths resolve, having checked that they do. `home` holds the manifest."""
    names = a_few(file_names(paths))
    shared = shared_start(names)
    prefixes = ["", *[shared[: at + 1] for at, character in enumerate(shared) if character == "/"][-_MAX_PREFIXES:]]
    found: list[tuple[tuple[int, int], str]] = []
    folders = _folders(root, home) if isinstance(root, Store) else []  # a database has none
    for folder in {str(one): one for one in folders}.values():
        for prefix in prefixes:
            rest = [name[len(prefix) :] for name in names]
            if "://" in rest[0] or rest[0][:1] == "/" or not count_present(folder, rest[:3]):
                continue
            options = [f"--root {shlex.quote(_shown(folder))}"] if str(folder) != str(root) else []
            if prefix:
                options.append(f"--drop-prefix {shlex.quote(prefix)}")
            if options and 2 * count_present(folder, rest) > len(rest):
                found.append(((len(options), len(prefix)), printable(" ".join(options))))
                break
    best = [options for cost, options in found if cost == min(found)[0]][:_SHOWN]
    if not best and (extension := _missing_extension(root, names)):
        return f"The files are in {root}, but their names end in {extension}. Add that to the paths in the list. "
    if not best:
        return f"Paths start from {root}; if that is wrong, give --root. "
    return f"Paths start from {root}. With {' or with '.join(best)} they are found. "
