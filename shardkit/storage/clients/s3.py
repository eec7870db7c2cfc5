"""S3 through s3fs, one request a call."""

import os
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client, Fatal
from shardkit.storage.files import Page
from shardkit.storage.window import Admit

s3fs = MissingExtra.load("s3fs", "Reading and writing s3://", "s3")

_FATAL = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_FATAL_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "NoSuchBucket", "InvalidBucketName")
_SINGLE_PUT_BYTES = 1_000_000_000


def _code(error: Exception) -> str:
    return str(getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", ""))


class S3Client(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        config = {
            "max_pool_connections": 64,
            "retries": {"total_max_attempts": 1},
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": SILENT_SECONDS,
        }
        own = {"config_kwargs": config | options.get("config_kwargs", {}), "use_listings_cache": False}
        super().__init__(s3fs.S3FileSystem(**options | own, skip_instance_cache=True))
        self.fs.retries = 1

    def outcome(self, error: Exception) -> Fault | Exception:
        if type(error).__name__ in _FATAL or _code(error) in _FATAL_CODES:
            return Fatal(
                f"{_code(error) or type(error).__name__}: {str(error).rstrip('.')}. "
                "Check the bucket's name and your credentials; a public bucket needs --storage-option anon=true"
            )
        if "Token" in _code(error) or "Skewed" in _code(error):  # expired credentials are no answer about the file
            return OSError(f"{_code(error)}: {error}")
        return super().outcome(error)

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, _, key = path.partition("/")
        return await self.fs._call_s3(method, Bucket=bucket, **{"Key": key} | self.fs.req_kw | arguments)

    async def _get(self, path: str, admit: Admit, **arguments: str) -> bytes:
        answer = await self._call("get_object", path, **arguments)
        try:
            admit(answer["ContentLength"])
            return bytes(await answer["Body"].read())
        finally:
            answer["Body"].close()

    async def read(self, path: str, admit: Admit) -> bytes:
        return await self._get(path, admit)

    async def range(self, path: str, start: int, stop: int) -> bytes:
        try:
            return await self._get(path, lambda size: None, Range=f"bytes={start}-{stop - 1}")
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b""

    async def size(self, path: str) -> int:
        return int((await self._call("head_object", path))["ContentLength"])

    async def download(self, path: str, local: str) -> None:
        body = (await self._call("get_object", path))["Body"]
        try:
            with open(local, "wb") as file:
                while piece := await body.read(1 << 20):
                    file.write(piece)
        finally:
            body.close()

    async def upload(self, local: str, path: str, temporary: str) -> None:
        # One PUT, where it is allowed: a killed multipart upload would leave parts that are billed.
        if os.path.getsize(local) > _SINGLE_PUT_BYTES:
            await self.fs._put_file(local, path, max_concurrency=2)
            return
        with open(local, "rb") as file:
            await self._call("put_object", path, Body=file)

    async def _list(self, folder: str, **arguments: str) -> tuple[list[tuple[str, int]], Any]:
        bucket, _, key = folder.partition("/")
        prefix = key and key + "/"
        answer = await self.fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **self.fs.req_kw | arguments)
        found = [(one["Key"], one["Size"]) for one in answer.get("Contents", ())]
        found += [(one["Prefix"][:-1], 0) for one in answer.get("CommonPrefixes", ())]
        return [(name[len(prefix) :], size) for name, size in found if name != prefix], answer

    async def names(self, folder: str) -> list[str]:
        found, answer = await self._list(folder, Delimiter="/")
        while answer.get("IsTruncated"):
            more, answer = await self._list(folder, Delimiter="/", ContinuationToken=answer["NextContinuationToken"])
            found += more
        return [name for name, _ in found]

    async def page(self, folder: str, token: str) -> Page | None:
        after = f"{folder}/{token}".partition("/")[2]
        found, answer = await self._list(folder, **{"StartAfter": after} if token else {})
        if not answer.get("IsTruncated"):
            return found, None
        return (found, found[-1][0]) if found else None

    async def delete(self, path: str) -> None:
        await self._call("delete_object", path)
