"""All file access. `connect` turns a path or URL into a `Store`."""

import os
from collections.abc import Mapping
from typing import Any

from shardkit.storage.base import PRIVATE, TEMPORARY, Store
from shardkit.storage.local import LocalStore

__all__ = ["PRIVATE", "TEMPORARY", "LocalStore", "Location", "Options", "Store", "connect", "connect_parent"]

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def connect(folder: Location, options: Options = None) -> Store:
    return LocalStore(os.path.expanduser(folder))


def connect_parent(file: Location, options: Options = None) -> tuple[Store, str]:
    """Return the folder that holds a file, and the file's name in it."""
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(file)))
    return LocalStore(folder), name
