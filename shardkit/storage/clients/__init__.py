"""One client for each kind of store. A process keeps each one, with its connections, until it is to log in anew.

Each goes round the traps of its library: names taken as patterns, two requests for one read,
retries within retries, and failures that pass for "no such file".
"""

import atexit
import os
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, cast

import fsspec

from shardkit.errors import MissingExtra
from shardkit.storage import store_at
from shardkit.storage.address import Address
from shardkit.storage.clients.base import Client
from shardkit.storage.clients.serial import SerialClient
from shardkit.storage.window import Window, in_threads

_clients: dict[Hashable, Client] = {}
_stale: set[Hashable] = set()
_lock = threading.RLock()
_ENVIRONMENT = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_", "FSSPEC_", "NETRC")
_MOST_CLIENTS = 32
# fsspec's zip file system prints a traceback if it is freed after the modules are.
atexit.register(_clients.clear)


def _foreign(address: Address, options: dict[str, Any]) -> Client:
    if address.inner and address.inner.protocol != "file":
        options = {address.inner.origin.partition(":")[0]: options}
    try:
        fs, _ = fsspec.core.url_to_fs(address.url, **options, skip_instance_cache=True)
    except ImportError as error:
        raise MissingExtra(f"{address.protocol}:// needs a package that is not installed: {error}") from None
    return Client(fs) if fs.async_impl and not address.inner else SerialClient(fs)


def _builder(address: Address) -> Callable[[dict[str, Any]], Client]:
    """Load the store's library, and return what makes a client out of options."""
    if address.protocol == "s3":
        from shardkit.storage.clients.s3 import S3Client

        return S3Client
    if address.protocol == "gs":
        from shardkit.storage.clients.gcs import GCSClient

        return GCSClient
    if address.protocol == "az":
        from shardkit.storage.clients.azure import AzureClient

        return partial(AzureClient, address.account)
    if address.protocol == "http":
        from shardkit.storage.clients.http import HTTPClient

        return HTTPClient
    if address.protocol == "sftp":
        from shardkit.storage.clients.sftp import SFTPClient

        return lambda options: SFTPClient(address.login | options)
    return partial(_foreign, address)


def _build(address: Address, options: dict[str, Any], silence: float) -> Client:
    if address.is_archive and address.inner:
        from shardkit.storage.clients.archive import ArchiveClient

        folder, name = address.inner.parent()
        return ArchiveClient(address.protocol, store_at(folder, options), name)
    # Some libraries log in as they are set up, and may look for credentials in several places in turn.
    build = _builder(address)
    [(_, built)] = in_threads(lambda options, _: build(options), [options], Window(1), 2 * silence)
    if isinstance(built, Exception):
        raise built
    return cast(Client, built)


def _key(address: Address, options: dict[str, Any], run: str) -> Hashable:
    environment = sorted(pair for pair in os.environ.items() if pair[0].startswith(_ENVIRONMENT))
    inner = address.inner and (address.inner.url, run)
    return os.getpid(), address.origin, address.account, repr(options), *environment, inner


def client_for(address: Address, options: dict[str, Any], run: str, silence: float) -> Client:
    """`run` tells one use from the next, for an archive may have changed in between."""
    key = _key(address, options, run)
    with _lock:
        old = _clients.get(key)
        if old and key not in _stale:
            return old
        new = _build(address, options, silence)
        if old:
            new.window, new.bulk.window = old.window, old.bulk.window
        elif len(_clients) >= _MOST_CLIENTS:
            del _clients[next(iter(_clients))]
        _clients[key] = new
        _stale.discard(key)
        return new


def renew(address: Address, options: dict[str, Any], run: str) -> None:
    """Have the next call look for credentials, and connect, anew."""
    if not address.is_archive:
        _stale.add(_key(address, options, run))
