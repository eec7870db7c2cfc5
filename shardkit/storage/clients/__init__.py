"""One client for each kind of store. A process keeps each one, with its connections.

Each goes round the traps of its library: names taken as patterns, two requests for one read,
retries within retries, and failures that pass for "no such file".
"""

import os
import threading
from collections.abc import Hashable
from typing import Any

from shardkit.errors import MissingExtra
from shardkit.storage.address import Address
from shardkit.storage.clients.base import Client
from shardkit.storage.stamps import NO_STAMP, disk_stamps

_clients: dict[Hashable, Client] = {}
_lock = threading.RLock()
_ENVIRONMENT = ("AWS_", "GOOGLE_", "STORAGE_", "FSSPEC_")
# An archive on another store is read in pieces of this size; the libraries' own is up to 50 MB.
_ARCHIVE_BLOCKS = {"s3": "default_block_size", "gs": "block_size", "http": "block_size"}


def _general(address: Address, options: dict[str, Any]) -> Client:
    import fsspec

    from shardkit.storage.clients.serial import ArchiveClient, SerialClient

    inner, stamp = address.inner, NO_STAMP
    if inner and inner.protocol != "file":
        protocol = inner.origin.partition(":")[0]
        blocks = {_ARCHIVE_BLOCKS[inner.protocol]: 1 << 20} if inner.protocol in _ARCHIVE_BLOCKS else {}
        options = {protocol: blocks | options}
    try:
        if inner and inner.protocol == "file" and address.is_archive:
            # Opened here, since fsspec would take its name as a pattern. It stays open as long as the client.
            file = open(inner.path, "rb")  # noqa: SIM115
            [stamp] = disk_stamps([os.fstat(file.fileno())])
            packing = {"compression": fsspec.utils.infer_compression(inner.path)} if address.protocol == "tar" else {}
            fs = fsspec.filesystem(address.protocol, fo=file, **packing)
        else:
            fs, _ = fsspec.core.url_to_fs(address.url, **options)
    except ImportError as error:
        raise MissingExtra(f"{address.protocol}:// needs a package that is not installed: {error}") from None
    if address.is_archive:
        return ArchiveClient(fs, stamp)
    return Client(fs) if fs.async_impl and not inner else SerialClient(fs)


def _build(address: Address, options: dict[str, Any]) -> Client:
    if address.protocol == "s3":
        from shardkit.storage.clients.s3 import S3Client

        return S3Client(options)
    if address.protocol == "gs":
        from shardkit.storage.clients.gcs import GCSClient

        return GCSClient(options)
    if address.protocol == "http":
        from shardkit.storage.clients.http import HTTPClient

        return HTTPClient(options)
    if address.protocol == "sftp":
        from shardkit.storage.clients.sftp import SFTPClient

        return SFTPClient(address.login | options)
    return _general(address, options)


def client_for(address: Address, options: dict[str, Any], run: str) -> Client:
    """`run` tells one use from the next, for an archive or a key may have changed in between."""
    environment = sorted(pair for pair in os.environ.items() if pair[0].startswith(_ENVIRONMENT))
    key = os.getpid(), address.origin, repr(options), *environment, address.inner and (address.inner.url, run)
    with _lock:
        if key not in _clients:
            if len(_clients) >= 32:
                del _clients[next(iter(_clients))]
            _clients[key] = _build(address, options)
        return _clients[key]
