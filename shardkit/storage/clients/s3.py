"""S3 through s3fs. Bulk reads go through obstore, with the credentials and endpoint that s3fs found."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.base import Page, T
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client, Fatal
from shardkit.storage.window import Admit, Refused

s3fs = MissingExtra.load("s3fs", "Reading and writing s3://", "s3")
obstore = MissingExtra.load("obstore", "Reading and writing s3://", "s3")

# With any other option, obstore might not do what s3fs does.
_PLAIN_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name", "requester_pays"}
_FATAL = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_FATAL_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "NoSuchBucket", "InvalidBucketName")
_SINGLE_PUT_BYTES = 1_000_000_000
_PAGE = 1000


def _code(error: Exception) -> str:
    return str(getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", ""))


class S3Client(Client):
    most_in_flight = 192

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
        self._is_plain = {*options, *options.get("client_kwargs", ())} - {"client_kwargs"} <= _PLAIN_OPTIONS
        self._fast: dict[str, asyncio.Future[Any]] = {}
        self._rescues = 0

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

    async def _credentials(self) -> dict[str, Any]:
        client = await self.fs.set_session()
        found = await client._request_signer._credentials.get_frozen_credentials()
        # botocore renews credentials ten minutes early, and obstore asks again five minutes before this.
        until = datetime.now(UTC) + timedelta(minutes=6)
        return {
            "access_key_id": found.access_key,
            "secret_access_key": found.secret_key,
            "token": found.token,
            "expires_at": until,
        }

    async def _open_fast(self, bucket: str) -> Any:
        client = await self.fs.set_session()
        endpoint, region = client.meta.endpoint_url, client.meta.region_name or "us-east-1"
        if endpoint in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"):
            try:
                answer = await client.head_bucket(Bucket=bucket)
            except Exception as error:  # a refusal names the bucket's region too
                answer = getattr(error, "response", {})
            region = answer["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"]
            endpoint = f"https://s3.{region}.amazonaws.com"
        return obstore.store.S3Store(
            bucket,
            config={
                "endpoint": endpoint,
                "region": region,
                "virtual_hosted_style_request": False,
                "skip_signature": bool(self.fs.anon),
                "request_payer": bool(self.fs.req_kw),
            },
            client_options={
                "allow_http": endpoint.startswith("http:"),
                "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
                "timeout": timedelta(seconds=SILENT_SECONDS),
            },
            retry_config={"max_retries": 0, "backoff": {}, "retry_timeout": timedelta(seconds=SILENT_SECONDS)},
            credential_provider=None if self.fs.anon else self._credentials,
        )

    async def _either(self, path: str, fast: Callable[[Any, str], Awaitable[T]], sure: Callable[[], Awaitable[T]]) -> T:
        """Try obstore, and leave every failure but "no such key" to s3fs, which alone judges them."""
        bucket, _, key = path.partition("/")
        if not self._is_plain or self._rescues > 64 or "//" in f"/{key}/" or "/." in f"/{key}":
            return await sure()
        try:
            if bucket not in self._fast:
                self._fast[bucket] = asyncio.ensure_future(self._open_fast(bucket))
            opening = self._fast[bucket]
            result = await fast(opening.result() if opening.done() else await asyncio.shield(opening), key)
            self._rescues = 0
            return result
        except Refused:
            raise
        except FileNotFoundError as error:
            if "NoSuchKey" in str(error):
                raise
        except Exception:
            pass
        result = await sure()
        self._rescues += 1  # many in a row: obstore does not suit this store
        return result

    async def _get(self, path: str, admit: Admit, **arguments: str) -> bytes:
        answer = await self._call("get_object", path, **arguments)
        try:
            admit(answer["ContentLength"])
            return bytes(await answer["Body"].read())
        finally:
            answer["Body"].close()

    async def read(self, path: str, admit: Admit) -> bytes:
        async def fast(store: Any, key: str) -> bytes:
            answer = await obstore.get_async(store, key)
            admit(answer.range[1])
            return bytes(await answer.bytes_async())

        return await self._either(path, fast, lambda: self._get(path, admit))

    async def range(self, path: str, start: int, stop: int) -> bytes:
        async def fast(store: Any, key: str) -> bytes:
            return bytes(await obstore.get_range_async(store, key, start=start, end=stop))

        try:
            return await self._either(
                path, fast, lambda: self._get(path, lambda size: None, Range=f"bytes={start}-{stop - 1}")
            )
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b""

    async def size(self, path: str) -> int:
        async def fast(store: Any, key: str) -> int:
            return int((await obstore.head_async(store, key))["size"])

        async def sure() -> int:
            return int((await self._call("head_object", path))["ContentLength"])

        return await self._either(path, fast, sure)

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
        key = folder.partition("/")[2]
        prefix = key and key + "/"

        async def fast(store: Any, _: str) -> tuple[list[tuple[str, int]], bool]:
            found: Any = await anext(
                aiter(obstore.list(store, key or None, offset=(token and prefix + token) or None, chunk_size=_PAGE)), []
            )
            return [(one["path"][len(prefix) :], one["size"]) for one in found], len(found) >= _PAGE

        async def sure() -> tuple[list[tuple[str, int]], bool]:
            found, answer = await self._list(folder, **{"StartAfter": prefix + token} if token else {})
            return found, answer.get("IsTruncated", False)

        found, has_more = await self._either(folder + "/*", fast, sure)
        return (found, found[-1][0] if has_more else None) if found or not has_more else None

    async def delete(self, path: str) -> None:
        await self._call("delete_object", path)
