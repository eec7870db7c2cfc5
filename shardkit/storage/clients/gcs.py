"""Google Cloud Storage through gcsfs."""

import json
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.base import Page
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client, Fatal
from shardkit.storage.stamps import NO_STAMP, Status, version_stamp

MissingExtra.load("gcsfs", "Reading and writing gs://", "gcs")


def _status(item: dict[str, Any]) -> Status:
    size = int(item["size"])
    return Status(size, version_stamp(size, item.get("generation")))


class GCSClient(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        from aiohttp import ClientTimeout

        # The plain class: the default one asks for each bucket's type over gRPC, again after every failure.
        from gcsfs.core import GCSFileSystem

        timeout = ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS)
        own = {"requests_timeout": timeout, "use_listings_cache": False, "skip_instance_cache": True}
        super().__init__(GCSFileSystem(**own | options))

    def outcome(self, error: Exception) -> Fault | Exception:
        if "Anonymous caller" in str(error):
            return Fatal(f"{error}. No credentials were found; run `gcloud auth application-default login`")
        return Fault.FORBIDDEN if str(error).startswith("Forbidden") else super().outcome(error)

    async def _request(self, path: str, *arguments: str, **options: Any) -> tuple[Any, bytes]:
        """GET without the library's own retries, which would outlast ours. It has no public way to turn them off."""
        once = self.fs._request.__wrapped__
        _, headers, _, body = await once(self.fs, "GET", path, *arguments, **options)
        return headers, bytes(body)

    async def _range_and_version(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        try:
            headers, data = await self._request(self.fs.url(path), headers={"Range": f"bytes={start}-{stop - 1}"})
        except Exception as error:
            if getattr(error, "code", None) != 416:
                raise
            return b"", None
        return data, headers.get("x-goog-generation")

    async def status(self, path: str) -> Status:
        return _status(json.loads((await self._request("b/{}/o/{}", *path.split("/", 1)))[1]))

    async def _list(self, folder: str, token: str, **options: str) -> Page:
        bucket, _, key = folder.partition("/")
        prefix = key and key + "/"
        _, body = await self._request("b/{}/o", bucket, prefix=prefix, pageToken=token or None, **options)
        answer = json.loads(body)
        found = [(one["name"], _status(one)) for one in answer.get("items", ())]
        found += [(name[:-1], Status(0, NO_STAMP)) for name in answer.get("prefixes", ())]
        return [(name[len(prefix) :], status) for name, status in found if name != prefix], answer.get("nextPageToken")

    async def page(self, folder: str, token: str) -> Page:
        return await self._list(folder, token, fields="items(name,size,generation),nextPageToken")

    async def names(self, folder: str) -> list[str]:
        found, token = await self._list(folder, "", delimiter="/")
        while token:
            more, token = await self._list(folder, token, delimiter="/")
            found += more
        return [name for name, _ in found]
