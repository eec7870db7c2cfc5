"""All file access. `connect` turns a path or URL into a `Store`."""

import os
from collections.abc import Mapping
from typing import Any

from shardkit.runtime.validation import Location
from shardkit.storage.address import Address
from shardkit.storage.base import PRIVATE, TEMPORARY, Files, Store
from shardkit.storage.local import LocalStore
from shardkit.storage.root import Root, store_at

__all__ = [
    "PRIVATE",
    "TEMPORARY",
    "Files",
    "LocalStore",
    "Location",
    "Root",
    "StorageOptions",
    "Store",
    "connect",
    "connect_images",
    "connect_parent",
]

StorageOptions = Mapping[str, Any] | None


def connect(folder: Location, options: StorageOptions = None) -> Store:
    return store_at(Address.parse(folder), options)


def connect_parent(file: Location, options: StorageOptions = None) -> tuple[Store, str]:
    """Return the folder that holds a file, and the file's name in it."""
    folder, name = Address.parse(file).parent()
    return store_at(folder, options), name


def connect_images(folder: Location, options: StorageOptions = None) -> Store:
    """As `connect`, for images. A zip or tar file stands for the folder that it holds."""
    address = Address.parse(folder)
    kind = address.path.rpartition(".")[2].lower()
    is_folder = address.protocol == "file" and os.path.isdir(address.path)
    if kind in ("zip", "tar") and not address.inner and not is_folder:
        address = Address(kind, f"{kind}://", "", inner=address)
    return store_at(address, options)
