"""SFTP through asyncssh, with fsspec's option names.

fsspec's own client makes one call at a time on a connection, cuts names at '?' and '#', and
trusts any host. This one reads ~/.ssh/config, known_hosts and the agent, as ssh does.
"""

import asyncio
import posixpath
from contextlib import suppress
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client, Fatal
from shardkit.storage.stamps import Contents, Status, time_stamp
from shardkit.storage.window import Admit

asyncssh = MissingExtra.load("asyncssh", "Reading and writing sftp://", "sftp")


class SFTPClient(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(None)
        self._options = {"connect_timeout": CONNECT_SECONDS, "keepalive_interval": SILENT_SECONDS / 4} | options
        if keys := self._options.pop("key_filename", None):
            self._options["client_keys"] = keys
        if self._options.pop("host_key_policy", None) == "auto_add":
            self._options["known_hosts"] = None
        self._opening: asyncio.Future[tuple[Any, Any]] | None = None

    async def _connect(self) -> tuple[Any, Any]:
        connection = await asyncssh.connect(**self._options)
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
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return Fatal(
                "the host's key is not the one in ~/.ssh/known_hosts. Connect once with ssh to check and record it, "
                "or trust any key with --storage-option host_key_policy=auto_add"
            )
        if isinstance(error, asyncssh.PermissionDenied | ValueError | FileNotFoundError):  # of a key file here
            return Fatal(f"cannot log in: {error}")
        is_lost = isinstance(error, asyncssh.SFTPConnectionLost | asyncssh.SFTPNoConnection)
        if is_lost and self._opening and self._opening.done():
            with suppress(Exception):  # the session can die while its connection lives
                self._opening.result()[0].close()
        return super().outcome(error)

    async def read(self, path: str, admit: Admit) -> Contents:
        try:
            async with (await self._sftp()).open(path, "rb") as file:
                size, stamp = _status(await file.stat())
                admit(size)
                return Contents([await _read(file, 0, size)], [stamp])
        except asyncssh.SFTPFailure:
            await self.status(path)  # some servers say no more than that of a folder
            raise

    async def range(self, path: str, start: int, stop: int) -> bytes:
        async with (await self._sftp()).open(path, "rb") as file:
            return await _read(file, start, stop - start)

    async def status(self, path: str) -> Status:
        return _status(await (await self._sftp()).stat(path))

    async def download(self, path: str, local: str) -> None:
        await (await self._sftp()).get(path, local, follow_symlinks=True, sparse=False)

    async def upload(self, local: str, path: str, temporary: str) -> None:
        sftp = await self._sftp()
        for folder in map(posixpath.dirname, (temporary, path)):
            if not await sftp.isdir(folder):
                await sftp.makedirs(folder, exist_ok=True)
        await sftp.put(local, temporary, follow_symlinks=True, sparse=False)
        await sftp.posix_rename(temporary, path)

    async def names(self, folder: str) -> list[str]:
        return [name for name in await (await self._sftp()).listdir(folder or "/") if name not in (".", "..")]

    async def delete(self, path: str) -> None:
        await (await self._sftp()).remove(path)

    async def prune(self, folder: str) -> None:
        with suppress(asyncssh.SFTPError):
            await (await self._sftp()).rmdir(folder)

    async def move(self, source: str, target: str) -> None:
        await (await self._sftp()).posix_rename(source, target)


async def _read(file: Any, start: int, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := await file.read(size - len(data), start + len(data))):
        data += more
    return data


def _status(attributes: Any) -> Status:
    if attributes.type != asyncssh.FILEXFER_TYPE_REGULAR:
        raise IsADirectoryError
    return Status(attributes.size, time_stamp(attributes.size, attributes.mtime))
