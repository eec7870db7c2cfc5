"""SFTP through asyncssh, with fsspec's option names.

fsspec's own client makes one call at a time on a connection, cuts names at '?' and '#', and
trusts any host. This one reads ~/.ssh/config, known_hosts and the agent, as ssh does.
"""

import asyncio
import posixpath
import weakref
from contextlib import suppress
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.clients.base import CONNECT_SECONDS, PIECE_BYTES, READ_SECONDS, Client
from shardkit.storage.failures import Fatal, Refusal
from shardkit.storage.stamps import Contents, Status, time_stamp
from shardkit.storage.window import Transfer

asyncssh = MissingExtra.load("asyncssh", "Reading and writing sftp://", "sftp")
_BLOCK_BYTES = 1 << 18  # OpenSSH's, in a whole file's transfer
_SET_ASIDE = ".replaced"


class SFTPClient(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(None)
        self._options = {"connect_timeout": CONNECT_SECONDS, "keepalive_interval": READ_SECONDS / 4} | options
        if keys := self._options.pop("key_filename", None):
            self._options["client_keys"] = keys
        if self._options.pop("host_key_policy", None) == "auto_add":
            self._options["known_hosts"] = None
        self._opening: asyncio.Future[tuple[Any, Any]] | None = None

    async def _connect(self) -> tuple[Any, Any]:
        try:
            connection = await asyncssh.connect(**self._options)
        except asyncssh.HostKeyNotVerifiable:
            # An alias in ~/.ssh/config keeps its capitals, but ssh records a host's own name without them.
            host = str(self._options.get("host", ""))
            if host == host.lower():
                raise
            connection = await asyncssh.connect(**self._options | {"host": host.lower()})
        weakref.finalize(self, asyncio.get_running_loop().call_soon_threadsafe, connection.abort)
        return connection, await connection.start_sftp_client(path_errors="surrogateescape")

    async def _sftp(self) -> Any:
        """Return the session that all calls share, made anew once it has failed."""
        old = self._opening
        if old is None or (old.done() and (old.exception() or old.result()[0].is_closed())):
            old = self._opening = asyncio.ensure_future(self._connect())
        return (await asyncio.shield(old))[1]

    def outcome(self, error: Exception) -> Fault | Exception:
        if isinstance(error, asyncssh.SFTPNoSuchFile | asyncssh.SFTPNoSuchPath):
            return Fault.MISSING
        if isinstance(error, asyncssh.SFTPPermissionDenied):
            return Fault.FORBIDDEN
        if isinstance(error, asyncssh.SFTPOpUnsupported | asyncssh.SFTPInvalidFilename | asyncssh.SFTPBadMessage):
            return Refusal(str(error))  # the last is what OpenSSH says of a name that is too long
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return Fatal(
                "the host's key is not the one in ~/.ssh/known_hosts. Connect once with ssh to check and record it, "
                "or trust any key with --storage-option host_key_policy=auto_add"
            )
        if isinstance(error, asyncssh.PermissionDenied | asyncssh.KeyExchangeFailed):
            return Fatal(f"cannot log in: {error}")
        if isinstance(error, ValueError | FileNotFoundError):  # of a key file here
            return Fatal(f"cannot log in: {error}")
        is_lost = isinstance(error, asyncssh.SFTPConnectionLost | asyncssh.SFTPNoConnection)
        if is_lost and self._opening and self._opening.done():
            with suppress(Exception):  # the session can die while its connection lives
                self._opening.result()[0].close()
        return super().outcome(error)

    async def read(self, path: str, transfer: Transfer) -> Contents:
        try:
            async with (await self._sftp()).open(path, "rb") as file:
                size, stamp = _status(await file.stat())
                transfer.admit(size)
                return Contents([await _read(file, 0, size, transfer)], [stamp])
        except asyncssh.SFTPFailure:
            await self.status(path)  # some servers say no more than that of a folder
            raise

    async def range(self, path: str, start: int, stop: int, transfer: Transfer) -> bytes:
        async with (await self._sftp()).open(path, "rb") as file:
            return await _read(file, start, stop, transfer)

    async def status(self, path: str) -> Status:
        return _status(await (await self._sftp()).stat(path))

    async def download(self, path: str, local: str, transfer: Transfer) -> None:
        await (await self._sftp()).get(path, local, **_copy_options(transfer))

    async def upload(self, local: str, path: str, temporary: str, transfer: Transfer) -> None:
        sftp = await self._sftp()
        for folder in map(posixpath.dirname, (temporary, path)):
            if not await sftp.isdir(folder):
                await sftp.makedirs(folder, exist_ok=True)
        await sftp.put(local, temporary, **_copy_options(transfer))
        await self.move(temporary, path, transfer)

    async def names(self, folder: str, transfer: Transfer) -> list[str]:
        names = []
        async for entry in (await self._sftp()).scandir(folder or "/"):
            transfer.advance()
            names.append(entry.filename)
        return [name for name in names if name not in (".", "..")]

    async def delete(self, path: str) -> None:
        await (await self._sftp()).remove(path)

    async def prune(self, folder: str) -> None:
        with suppress(asyncssh.SFTPError):
            await (await self._sftp()).rmdir(folder)

    async def move(self, source: str, target: str, transfer: Transfer) -> None:
        sftp = await self._sftp()
        try:
            await sftp.posix_rename(source, target)
        except asyncssh.SFTPOpUnsupported:
            # The protocol's own rename replaces nothing. The old file is kept until the new one is in its place.
            await sftp.stat(source)
            if await sftp.lexists(target):
                with suppress(asyncssh.SFTPNoSuchFile):
                    await sftp.remove(target + _SET_ASIDE)
                await sftp.rename(target, target + _SET_ASIDE)
            await sftp.rename(source, target)
            with suppress(asyncssh.SFTPNoSuchFile):
                await sftp.remove(target + _SET_ASIDE)


def _copy_options(transfer: Transfer) -> dict[str, Any]:
    transfer.advance(_BLOCK_BYTES)
    return {"follow_symlinks": True, "sparse": False, "progress_handler": lambda *_: transfer.advance(_BLOCK_BYTES)}


async def _read(file: Any, start: int, stop: int, transfer: Transfer) -> bytes:
    pieces = []
    while start < stop:
        transfer.advance(size := min(stop - start, PIECE_BYTES))
        if not (piece := await file.read(size, start)):
            break
        pieces.append(piece)
        start += len(piece)
    return b"".join(pieces)


def _status(attributes: Any) -> Status:
    if attributes.type != asyncssh.FILEXFER_TYPE_REGULAR:
        raise IsADirectoryError
    return Status(attributes.size, time_stamp(attributes.size, attributes.mtime))
