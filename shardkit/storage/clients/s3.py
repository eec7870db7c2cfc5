"""S3: through s3fs, with bulk reads through obstore, which uses the credentials and the endpoint that s3fs found.

obstore's blocking calls, in threads, take a tenth of s3fs's CPU time. Every failure but "no such
key" is tried again through s3fs, which alone judges it.
"""

import asyncio
import io
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import IO, Any

from fsspec.callbacks import Callback

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.base import Outcomes, Page
from shardkit.storage.clients.base import (
    CONNECT_SECONDS,
    READ_SECONDS,
    BucketClient,
    Client,
    WatchedFile,
    content_md5,
)
from shardkit.storage.failures import Fatal, Refusal, http_outcome
from shardkit.storage.stamps import NO_STAMP, Contents, Status, time_stamp, version_stamp
from shardkit.storage.window import ALONE, NoRoom, TooLarge, Transfer, in_threads

s3fs = MissingExtra.load("s3fs", "Reading and writing s3://", "s3")
obstore = MissingExtra.load("obstore", "Reading and writing s3://", "s3")

_FATAL = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_FATAL_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "NoSuchBucket", "InvalidBucketName")
# These come with a status of 400 or 403, but are no answer about the file. "Token" is for expired credentials.
_PASSING_CODES = ("Token", "Skewed", "Expired", "Timeout", "Throttl", "Limit", "BadDigest", "Mismatch", "Incomplete")
_SINGLE_PUT_BYTES = 1_000_000_000
_PART_BYTES = 50 << 20
_DIRECTORY_BUCKET = "--x-s3"

# With any other option, obstore might not do what s3fs does.
_PLAIN_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name", "requester_pays"}
_LOADED_IN = os.getpid()  # obstore's threads do not survive a fork, and a call in the child would hang
_PAGE = 1000
_AFTER = "after "  # begins obstore's page tokens, which are keys, since it hides the store's own
_CHUNK_BYTES = 1 << 18
_RESCUES = 64  # this many in a row, and obstore does not suit the store


def _response(error: Exception) -> dict[str, Any]:
    return getattr(error.__cause__, "response", None) or {}


def _code(error: Exception) -> str:
    return str(_response(error).get("Error", {}).get("Code", ""))


def _status(size: int, etag: str | None, modified: datetime | None) -> Status:
    return Status(size, version_stamp(size, etag) or time_stamp(size, modified.timestamp() if modified else None))


def _boto_status(size: int, answer: dict[str, Any]) -> Status:
    return _status(size, answer.get("ETag"), answer.get("LastModified"))


def _obstore_status(meta: dict[str, Any]) -> Status:
    return _status(meta["size"], meta["e_tag"], meta["last_modified"])


def _obstore_body(answer: Any, size: int, transfer: Transfer) -> bytes:
    if size <= _CHUNK_BYTES:
        transfer.advance(size)
        return bytes(answer.bytes())
    pieces = []
    transfer.advance(_CHUNK_BYTES)
    for piece in answer.stream(_CHUNK_BYTES):
        transfer.advance(_CHUNK_BYTES)
        pieces.append(piece)
    return b"".join(pieces)


class S3Client(BucketClient):
    def __init__(self, options: dict[str, Any]) -> None:
        config = {
            "max_pool_connections": 64,
            "retries": {"total_max_attempts": 1},
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": READ_SECONDS,
            "request_checksum_calculation": "when_required",  # many stores refuse the CRC32 headers; see `upload`
        }
        options, of_client = dict(options), dict(options.get("client_kwargs") or {})
        if "region_name" in options:
            of_client["region_name"] = options.pop("region_name")
        own = {"config_kwargs": config | options.get("config_kwargs", {}), "client_kwargs": of_client}
        super().__init__(s3fs.S3FileSystem(**options | own | {"use_listings_cache": False}, skip_instance_cache=True))
        self.fs.retries = 1
        is_plain = {*options, *of_client} - {"client_kwargs"} <= _PLAIN_OPTIONS
        self._bulk = BulkS3Client(self) if is_plain and os.getpid() == _LOADED_IN else None

    @property
    def bulk(self) -> Client:
        return self._bulk or self

    def outcome(self, error: Exception) -> Fault | Exception:
        code, answer = _code(error), _response(error).get("ResponseMetadata", {})
        cause = f"{code or type(error).__name__}: {str(error).rstrip('.')}"
        if type(error).__name__ in _FATAL or code in _FATAL_CODES:
            return Fatal(
                f"{cause}. Check the bucket's name and your credentials; a public bucket needs "
                "--storage-option anon=true"
            )
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return Fatal(f"{cause}. If you trust its issuer, name its certificate in AWS_CA_BUNDLE")
        if code == "InvalidObjectState":  # it is archived, which S3 tells with a 403
            return Refusal(cause)
        if "HTTPStatusCode" not in answer:
            return super().outcome(error)
        if answer["HTTPStatusCode"] in (400, 403) and any(word in code for word in _PASSING_CODES):
            return OSError(cause)
        return http_outcome(answer["HTTPStatusCode"], cause, answer.get("HTTPHeaders", {}).get("retry-after"))

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, _, key = path.partition("/")
        return await self.fs._call_s3(method, Bucket=bucket, **{"Key": key} | self.fs.req_kw | arguments)

    async def _get(self, path: str, file: IO[bytes], transfer: Transfer, is_held: bool, **arguments: str) -> Status:
        answer = await self._call("get_object", path, **arguments)
        try:
            if is_held:
                transfer.admit(answer["ContentLength"])
            while piece := await answer["Body"].read(1 << 20):
                transfer.advance()
                file.write(piece)
        finally:
            answer["Body"].close()
        return _boto_status(file.tell(), answer)

    async def read(self, path: str, transfer: Transfer) -> Contents:
        status = await self._get(path, body := io.BytesIO(), transfer, is_held=True)
        return Contents([body.getvalue()], [status.stamp])

    async def range(self, path: str, start: int, stop: int, transfer: Transfer) -> bytes:
        body = io.BytesIO()
        try:
            await self._get(path, body, transfer, is_held=False, Range=f"bytes={start}-{stop - 1}")
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
        return body.getvalue()

    async def status(self, path: str) -> Status:
        try:
            answer = await self._call("head_object", path)
        except OSError as error:
            if _code(error) == "400":  # the answer to a HEAD has no body, so only a GET tells an expired token
                await self.range(path, 0, 1, ALONE)
            raise
        return _boto_status(answer["ContentLength"], answer)

    async def download(self, path: str, local: str, transfer: Transfer) -> None:
        with open(local, "wb") as file:
            await self._get(path, file, transfer, is_held=False)

    async def upload(self, local: str, path: str, temporary: str, transfer: Transfer) -> None:
        # One PUT, where it is allowed: a killed multipart upload would leave parts that are billed.
        if os.path.getsize(local) > _SINGLE_PUT_BYTES:
            transfer.advance(2 * _PART_BYTES)
            progress = Callback(hooks={"deadline": lambda *_: transfer.advance(2 * _PART_BYTES)})
            await self.fs._put_file(local, path, callback=progress, chunksize=_PART_BYTES, max_concurrency=2)
            return
        if path.partition("/")[0].endswith(_DIRECTORY_BUCKET):  # the one kind that takes no MD5
            checksum = {"ChecksumAlgorithm": "CRC32"}
        else:
            checksum = {"ContentMD5": await content_md5(local, transfer)}
        with WatchedFile(local, transfer) as file:
            await self._call("put_object", path, Body=file, **checksum)

    async def _keys(self, bucket: str, prefix: str, token: str, delimiter: str | None) -> Page:
        arguments = self.fs.req_kw | ({"Delimiter": delimiter} if delimiter else {})
        if token.startswith(_AFTER):
            arguments["StartAfter"] = token.removeprefix(_AFTER)
        elif token:
            arguments["ContinuationToken"] = token
        try:
            answer = await self.fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **arguments)
        except OSError as error:
            if "StartAfter" in arguments and isinstance(self.outcome(error), Refusal):  # as directory buckets do
                return await self._keys(bucket, prefix, "", delimiter)
            raise
        found = [(one["Key"], _boto_status(one["Size"], one)) for one in answer.get("Contents", ())]
        found += [(one["Prefix"], Status(0, NO_STAMP)) for one in answer.get("CommonPrefixes", ())]
        return found, answer["NextContinuationToken"] if answer.get("IsTruncated") else None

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

    def each[Item](
        self, function: Callable[[Item, Transfer], Awaitable[Any]], items: Sequence[Item], silence: float
    ) -> Outcomes[Any]:
        return in_threads(lambda item, transfer: self.at_once(function(item, transfer)), items, self.window, silence)

    def _wait[T](self, call: Coroutine[Any, Any, T]) -> T:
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
                "read_timeout": timedelta(seconds=READ_SECONDS),
                "timeout": timedelta(days=1),  # for a whole request, however well it goes
            },
            retry_config={"max_retries": 0, "backoff": {}, "retry_timeout": timedelta(seconds=READ_SECONDS)},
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

    def _either[T](self, path: str, fast: Callable[[Any, str], T], sure: Callable[[], Coroutine[Any, Any, T]]) -> T:
        bucket, _, key = path.partition("/")
        is_odd = "//" in f"/{key}/" or "/." in f"/{key}"  # obstore would tidy such a key into another
        if is_odd or self._rescues > _RESCUES or (store := self._bucket(bucket)) is None:
            return self._wait(sure())
        try:
            result = fast(store, key)
            self._rescues = 0
            return result
        except NoRoom, TooLarge:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and "NoSuchKey" in str(error):
                raise
        result = self._wait(sure())
        self._rescues += 1
        return result

    async def read(self, path: str, transfer: Transfer) -> Contents:
        def fast(store: Any, key: str) -> Contents:
            answer = obstore.get(store, key)
            size, stamp = _obstore_status(answer.meta)
            transfer.admit(size)
            return Contents([_obstore_body(answer, size, transfer)], [stamp])

        return self._either(path, fast, lambda: self._sure.read(path, transfer))

    async def range(self, path: str, start: int, stop: int, transfer: Transfer) -> bytes:
        def fast(store: Any, key: str) -> bytes:
            return _obstore_body(obstore.get(store, key, options={"range": (start, stop)}), stop - start, transfer)

        return self._either(path, fast, lambda: self._sure.range(path, start, stop, transfer))

    async def status(self, path: str) -> Status:
        def fast(store: Any, key: str) -> Status:
            return _obstore_status(obstore.head(store, key))

        return self._either(path, fast, lambda: self._sure.status(path))

    async def page(self, folder: str, token: str) -> Page | None:
        if token and not token.startswith(_AFTER):
            return self._wait(self._sure.page(folder, token))
        key = folder.partition("/")[2]
        prefix = key and key + "/"

        def fast(store: Any, _: str) -> Page:
            pages = obstore.list(store, key or None, offset=token.removeprefix(_AFTER) or None, chunk_size=_PAGE)
            found = [(one["path"][len(prefix) :], _obstore_status(one)) for one in next(iter(pages), ())]
            return found, _AFTER + prefix + found[-1][0] if len(found) >= _PAGE else None

        return self._either(folder + "/*", fast, lambda: self._sure.page(folder, token))
