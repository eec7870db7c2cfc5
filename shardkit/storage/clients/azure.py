"""Azure Blob Storage, on the client that adlfs sets up. adlfs's own calls would cut a name at '#' or '?'."""

import asyncio
import uuid
from contextlib import suppress
from typing import Any

from shardkit.errors import Fault, MissingExtra, UsageError
from shardkit.storage.base import Page
from shardkit.storage.clients.base import CONNECT_SECONDS, PIECE_BYTES, READ_SECONDS, BucketClient
from shardkit.storage.failures import Fatal, Refusal, http_outcome
from shardkit.storage.stamps import NO_STAMP, Status, version_stamp
from shardkit.storage.window import Transfer

adlfs = MissingExtra.load("adlfs", "Reading and writing az://", "azure")

_PUBLIC_CLOUD = ".core.windows.net"
_FATAL_CODES = ("AuthenticationFailed", "AuthorizationFailure", "AccountIsDisabled", "ContainerNotFound")
_LASTING_CONFLICTS = ("BlobArchived", "BlobBeingRehydrated", "BlobImmutableDueToPolicy", "PublicAccessNotPermitted")
_BLOCK_BYTES = 2 * PIECE_BYTES
_ONCE = {"retry_total": 0, "connection_timeout": CONNECT_SECONDS, "read_timeout": READ_SECONDS}


def _status(blob: Any) -> Status:
    return Status(blob.size, version_stamp(blob.size, blob.etag))


def _is_folder(blob: Any) -> bool:
    """An account with a hierarchical namespace shows each folder as an empty blob."""
    return any(name.lower() == "hdi_isfolder" and value == "true" for name, value in (blob.metadata or {}).items())


class AzureClient(BucketClient):
    def __init__(self, host: str, options: dict[str, Any]) -> None:
        """`host` is the account's, where the URL names it."""
        account, _, domain = host.partition(".")
        own = {"account_name": account or None, "skip_instance_cache": True}
        super().__init__(adlfs.AzureBlobFileSystem(**own | options))
        self._service = self.fs.service_client
        if account and self._service.account_name not in (account, None):
            raise UsageError(
                f"the URL names the Azure account {account}, but the connection string or account_name is for "
                f"{self._service.account_name}"
            )
        if domain and not host.endswith(_PUBLIC_CLOUD) and self._service.primary_hostname.endswith(_PUBLIC_CLOUD):
            raise UsageError(f"{host} is not in Azure's public cloud; give its blob host as the option account_host")

    def outcome(self, error: Exception) -> Fault | Exception:
        from azure.core.exceptions import ClientAuthenticationError, HttpResponseError

        if not isinstance(error, HttpResponseError):
            return super().outcome(error)
        summary = str(error).partition("\n")[0].rstrip(".")
        answer: Any = error.response
        if answer is None:
            return Fatal(f"{summary}. Run `az login`") if isinstance(error, ClientAuthenticationError) else error
        code = answer.headers.get("x-ms-error-code", "")
        cause = f"{code or answer.status_code}: {summary}"
        if code in _FATAL_CODES:
            return Fatal(f"{cause}. Check the container's name, your credentials and the account's firewall")
        if code in _LASTING_CONFLICTS:
            return Refusal(cause)
        return http_outcome(answer.status_code, cause, answer.headers.get("Retry-After"))

    def _blob(self, path: str) -> Any:
        container, _, key = path.lstrip("/").partition("/")
        if not key:
            raise IsADirectoryError
        return self._service.get_blob_client(container.partition("@")[0], key)

    async def _piece(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        try:
            answer = await self._blob(path).download_blob(start, stop - start, **_ONCE)
        except Exception as error:
            if getattr(error, "status_code", None) != 416:
                raise
            return b"", None
        return await answer.readall(), answer.properties.etag

    async def status(self, path: str) -> Status:
        blob = await self._blob(path).get_blob_properties(**_ONCE)
        if _is_folder(blob):
            raise IsADirectoryError
        return _status(blob)

    async def _keys(self, bucket: str, prefix: str, token: str, delimiter: str | None) -> Page:
        container = self._service.get_container_client(bucket.partition("@")[0])
        if delimiter:
            listing = container.walk_blobs(prefix or None, delimiter=delimiter, **_ONCE)
        else:
            listing = container.list_blobs(prefix or None, **_ONCE)
        pages = listing.by_page(token or None)
        found = [(one.name, Status(0, NO_STAMP) if delimiter else _status(one)) async for one in await anext(pages)]
        return found, pages.continuation_token or None

    async def upload(self, local: str, path: str, temporary: str, transfer: Transfer) -> None:
        # Block by block, since the library would send 64 MB with no sign of progress. The commit shows them all.
        blob, blocks = self._blob(path), []
        with open(local, "rb") as file:
            data = file.read(_BLOCK_BYTES)
            if len(data) < _BLOCK_BYTES:
                transfer.advance(len(data))
                await blob.upload_blob(data, overwrite=True, **_ONCE)
                return
            while data:
                transfer.advance(len(data))
                blocks.append(uuid.uuid4().hex)
                await blob.stage_block(blocks[-1], data, **_ONCE)
                data = file.read(_BLOCK_BYTES)
        await blob.commit_block_list(blocks, **_ONCE)

    async def delete(self, path: str) -> None:
        await self._blob(path).delete_blob(delete_snapshots="include", **_ONCE)

    async def prune(self, folder: str) -> None:
        with suppress(Exception):  # there is no such folder, or it is not empty
            if _is_folder(await self._blob(folder).get_blob_properties(**_ONCE)):
                await self._blob(folder).delete_blob(**_ONCE)

    async def _copy(self, source: str, target: str, transfer: Transfer) -> None:
        blob = self._blob(target)
        state = (await blob.start_copy_from_url(self._blob(source).url, **_ONCE))["copy_status"]
        while state == "pending":
            await asyncio.sleep(0.2)
            state = (await blob.get_blob_properties(**_ONCE)).copy.status
        if state != "success":
            raise OSError(f"the copy within the store has ended as '{state}'")
