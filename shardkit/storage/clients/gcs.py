"""Google Cloud Storage through gcsfs."""

import json
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.base import Page
from shardkit.storage.clients.base import CONNECT_SECONDS, READ_SECONDS, BucketClient, WatchedFile, content_md5
from shardkit.storage.failures import Fatal, Refusal, http_outcome
from shardkit.storage.stamps import NO_STAMP, Status, version_stamp
from shardkit.storage.window import Transfer

gcsfs = MissingExtra.load("gcsfs", "Reading and writing gs://", "gcs")
_OBJECT = "b/{}/o/{}"


def _status(item: dict[str, Any]) -> Status:
    size = int(item["size"])
    return Status(size, version_stamp(size, item.get("generation")))


class GCSClient(BucketClient):
    def __init__(self, options: dict[str, Any]) -> None:
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
        own = {"requests_timeout": timeout, "use_listings_cache": False, "skip_instance_cache": True}
        # The plain class: the default one asks for each bucket's type over gRPC, again after every failure.
        super().__init__(gcsfs.core.GCSFileSystem(**own | options))

    def outcome(self, error: Exception) -> Fault | Exception:
        text = str(error)
        if "Anonymous caller" in text:
            return Fatal(f"{text}. No credentials were found; run `gcloud auth application-default login`")
        if "requester pays" in text.lower():
            return Fatal(f"{text}. Give --storage-option requester_pays=PROJECT")
        if text.startswith("Forbidden"):
            return Fault.FORBIDDEN
        if text.startswith("Bad Request"):
            return Refusal(text.replace("\n", ": "))
        if isinstance(error, gcsfs.retry.HttpError) and error.code not in (None, 401):  # 401 is a token's expiry
            return http_outcome(int(error.code), text)
        return super().outcome(error)

    async def _request(self, method: str, path: str, *arguments: str, **options: Any) -> tuple[Any, bytes]:
        """Ask without the library's own retries, which would outlast ours. It has no public way to turn them off."""
        once = self.fs._request.__wrapped__
        _, headers, _, body = await once(self.fs, method, path, *arguments, **options)
        return headers, bytes(body)

    async def _json(self, method: str, path: str, *arguments: str, **options: Any) -> Any:
        return json.loads((await self._request(method, path, *arguments, **options))[1])

    async def _piece(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        try:
            span = {"Range": f"bytes={start}-{stop - 1}"}
            headers, data = await self._request("GET", self.fs.url(path), headers=span)
        except gcsfs.retry.HttpError as error:
            if error.code != 416:
                raise
            return b"", None
        return data, headers.get("x-goog-generation")

    async def status(self, path: str) -> Status:
        return _status(await self._json("GET", _OBJECT, *path.split("/", 1)))

    async def _keys(self, bucket: str, prefix: str, token: str, delimiter: str | None) -> Page:
        fields = "items(name,size,generation),prefixes,nextPageToken"
        answer = await self._json(
            "GET", "b/{}/o", bucket, prefix=prefix, pageToken=token or None, delimiter=delimiter, fields=fields
        )
        found = [(one["name"], _status(one)) for one in answer.get("items", ())]
        found += [(name, Status(0, NO_STAMP)) for name in answer.get("prefixes", ())]
        return found, answer.get("nextPageToken") or None

    async def upload(self, local: str, path: str, temporary: str, transfer: Transfer) -> None:
        # One streamed request. The library would send 50 MB at a time, with no sign of progress.
        bucket, _, key = path.partition("/")
        url = self.fs.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
        md5 = await content_md5(local, transfer)
        headers = {"Content-Type": "application/octet-stream", "X-Goog-Hash": f"md5={md5}"}
        with WatchedFile(local, transfer) as file:
            await self._request("POST", url, bucket, uploadType="media", name=key, headers=headers, data=file)

    async def delete(self, path: str) -> None:
        await self._request("DELETE", _OBJECT, *path.split("/", 1))

    async def _copy(self, source: str, target: str, transfer: Transfer) -> None:
        url, names = f"{_OBJECT}/rewriteTo/{_OBJECT}", [*source.split("/", 1), *target.split("/", 1)]
        answer = await self._json("POST", url, *names, json={})
        while not answer["done"]:
            transfer.advance()
            answer = await self._json("POST", url, *names, json={}, rewriteToken=answer["rewriteToken"])
