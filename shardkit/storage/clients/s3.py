"""S3: through s3fs, with bulk reads through obstore, which uses the credentials and the endpoint that s3fs found.

obstore's blocking calls, in threads, take a tenth of s3fs's CPU time. Every failure but "no such
key" is tried again through s3fs, which alone judges it.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.runtime.arrays import T
from shardkit.storage.base import Item, Outcomes, Page
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client, Fatal
from shardkit.storage.stamps import NO_STAMP, Contents, Status, time_stamp, version_stamp
from shardkit.storage.window import Admit, Refused, in_threads

s3fs = MissingExtra.load("s3fs", "Reading and writing s3://", "s3")

_FATAL = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_FATAL_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "NoSuchBucket", "InvalidBucketName")
_SINGLE_PUT_BYTES = 1_000_000_000
obstore = MissingExtra.load("obstore", "Reading and writing s3://", "s3")

# With any other option, obstore might not do what s3fs does.
_PLAIN_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name", "requester_pays"}
_LOADED_IN = os.getpid()  # obstore's threads do not survive a fork, and a call in the child would hang
_PAGE = 1000
_RESCUES = 64  # this many in a row, and obstore does not suit the store


def _code(error: Exception) -> str:
    return str(getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", ""))


def _status(size: int, etag: str | None, modified: datetime | None) -> Status:
    return Status(size, version_stamp(size, etag) or time_stamp(size, modified.timestamp() if modified else None))


def _boto_status(size: int, answer: dict[str, Any]) -> Status:
    return _status(size, answer.get("ETag"), answer.get("LastModified"))


def _obstore_status(meta: dict[str, Any]) -> Status:
    return _status(meta["size"], meta["e_tag"], meta["last_modified"])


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
        is_plain = {*options, *options.get("client_kwargs", ())} - {"client_kwargs"} <= _PLAIN_OPTIONS
        if is_plain and os.getpid() == _LOADED_IN:
            self.bulk = BulkS3Client(self)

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

    async def _get(self, path: str, admit: Admit, **arguments: str) -> Contents:
        answer = await self._call("get_object", path, **arguments)
        try:
            admit(answer["ContentLength"])
            data = bytes(await answer["Body"].read())
            return Contents([data], [_boto_status(len(data), answer).stamp])
        finally:
            answer["Body"].close()

    async def read(self, path: str, admit: Admit) -> Contents:
        return await self._get(path, admit)

    async def range(self, path: str, start: int, stop: int) -> bytes:
        try:
            return (await self._get(path, lambda size: None, Range=f"bytes={start}-{stop - 1}"))[0]
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b""

    async def status(self, path: str) -> Status:
        answer = await self._call("head_object", path)
        return _boto_status(answer["ContentLength"], answer)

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

    async def _list(self, folder: str, **arguments: str) -> tuple[list[tuple[str, Status]], Any]:
        bucket, _, key = folder.partition("/")
        prefix = key and key + "/"
        answer = await self.fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **self.fs.req_kw | arguments)
        found = [(one["Key"], _boto_status(one["Size"], one)) for one in answer.get("Contents", ())]
        found += [(one["Prefix"][:-1], Status(0, NO_STAMP)) for one in answer.get("CommonPrefixes", ())]
        return [(name[len(prefix) :], status) for name, status in found if name != prefix], answer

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


class BulkS3Client(Client):
    """Reads, sizes and pages alone. Its coroutines block, and never wait."""

    most_in_flight = 192

    def __init__(self, sure: S3Client) -> None:
        super().__init__(sure.fs)
        self._sure, self._lock = sure, threading.Lock()
        self._buckets: dict[str, Any] = {}
        self._rescues = 0

    def outcome(self, error: Exception) -> Fault | Exception:
        return self._sure.outcome(error)

    def each(self, call: Callable[[Item, Admit], Awaitable[Any]], items: Sequence[Item]) -> Outcomes[Any]:
        return in_threads(lambda item, admit: self.at_once(call(item, admit)), items, self._window)

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self.fs.loop).result()

    def _credentials(self) -> dict[str, Any]:
        key, secret, token = self.fs.key, self.fs.secret, self.fs.token
        if key is None:
            found = self._wait(self._wait(self.fs.session.get_credentials()).get_frozen_credentials())
            key, secret, token = found.access_key, found.secret_key, found.token
        # botocore renews credentials ten minutes early, and obstore asks again five minutes before this.
        until = datetime.now(UTC) + timedelta(minutes=6)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": until}

    def _open(self, bucket: str) -> Any:
        client = self._wait(self.fs.set_session())
        endpoint, region = client.meta.endpoint_url, client.meta.region_name or "us-east-1"
        if endpoint in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"):
            try:
                answer = self._wait(client.head_bucket(Bucket=bucket))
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

    def _bucket(self, name: str) -> Any:
        if name not in self._buckets:
            with self._lock:
                if name not in self._buckets:
                    store = None
                    with suppress(Exception):
                        store = self._open(name)
                    self._buckets[name] = store
        return self._buckets[name]

    def _either(self, path: str, fast: Callable[[Any, str], T], sure: Callable[[], Coroutine[Any, Any, T]]) -> T:
        bucket, _, key = path.partition("/")
        is_odd = "//" in f"/{key}/" or "/." in f"/{key}"  # obstore would tidy such a key into another
        if is_odd or self._rescues > _RESCUES or (store := self._bucket(bucket)) is None:
            return self._wait(sure())
        try:
            result = fast(store, key)
            self._rescues = 0
            return result
        except Refused:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and "NoSuchKey" in str(error):
                raise
        result = self._wait(sure())
        self._rescues += 1
        return result

    async def read(self, path: str, admit: Admit) -> Contents:
        def fast(store: Any, key: str) -> Contents:
            answer = obstore.get(store, key)
            size, stamp = _obstore_status(answer.meta)
            admit(size)
            return Contents([bytes(answer.bytes())], [stamp])

        return self._either(path, fast, lambda: self._sure.read(path, admit))

    async def range(self, path: str, start: int, stop: int) -> bytes:
        def fast(store: Any, key: str) -> bytes:
            return bytes(obstore.get_range(store, key, start=start, end=stop))

        return self._either(path, fast, lambda: self._sure.range(path, start, stop))

    async def status(self, path: str) -> Status:
        return self._either(
            path, lambda store, key: _obstore_status(obstore.head(store, key)), lambda: self._sure.status(path)
        )

    async def page(self, folder: str, token: str) -> Page | None:
        key = folder.partition("/")[2]
        prefix = key and key + "/"

        def fast(store: Any, _: str) -> Page | None:
            pages = obstore.list(store, key or None, offset=prefix + token if token else None, chunk_size=_PAGE)
            found = [(one["path"][len(prefix) :], _obstore_status(one)) for one in next(iter(pages), ())]
            return found, found[-1][0] if len(found) >= _PAGE else None

        return self._either(folder + "/*", fast, lambda: self._sure.page(folder, token))
