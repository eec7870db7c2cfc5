"""S3 with bulk reads through obstore, using the credentials and the endpoint that s3fs found.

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
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client
from shardkit.storage.clients.s3 import S3Client
from shardkit.storage.files import Item, Outcomes, Page
from shardkit.storage.window import Admit, Refused, in_threads

obstore = MissingExtra.load("obstore", "Reading and writing s3://", "s3")

# With any other option, obstore might not do what s3fs does.
_PLAIN_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name", "requester_pays"}
_LOADED_IN = os.getpid()  # obstore's threads do not survive a fork, and a call in the child would hang
_PAGE = 1000
_RESCUES = 64  # this many in a row, and obstore does not suit the store


def s3_client(options: dict[str, Any]) -> Client:
    is_plain = {*options, *options.get("client_kwargs", ())} - {"client_kwargs"} <= _PLAIN_OPTIONS
    return BulkS3Client(S3Client(options)) if is_plain and os.getpid() == _LOADED_IN else S3Client(options)


class BulkS3Client(Client):
    """Its coroutines block, and never wait."""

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

    async def read(self, path: str, admit: Admit) -> bytes:
        def fast(store: Any, key: str) -> bytes:
            answer = obstore.get(store, key)
            admit(answer.range[1])
            return bytes(answer.bytes())

        return self._either(path, fast, lambda: self._sure.read(path, admit))

    async def range(self, path: str, start: int, stop: int) -> bytes:
        def fast(store: Any, key: str) -> bytes:
            return bytes(obstore.get_range(store, key, start=start, end=stop))

        return self._either(path, fast, lambda: self._sure.range(path, start, stop))

    async def size(self, path: str) -> int:
        return self._either(
            path, lambda store, key: int(obstore.head(store, key)["size"]), lambda: self._sure.size(path)
        )

    async def page(self, folder: str, token: str) -> Page | None:
        key = folder.partition("/")[2]
        prefix = key and key + "/"

        def fast(store: Any, _: str) -> Page | None:
            pages = obstore.list(store, key or None, offset=prefix + token if token else None, chunk_size=_PAGE)
            found = [(one["path"][len(prefix) :], one["size"]) for one in next(iter(pages), ())]
            return found, found[-1][0] if len(found) >= _PAGE else None

        return self._either(folder + "/*", fast, lambda: self._sure.page(folder, token))

    async def download(self, path: str, local: str) -> None:
        self._wait(self._sure.download(path, local))

    async def upload(self, local: str, path: str, temporary: str) -> None:
        self._wait(self._sure.upload(local, path, temporary))

    async def names(self, folder: str) -> list[str]:
        return self._wait(self._sure.names(folder))

    async def delete(self, path: str) -> None:
        self._wait(self._sure.delete(path))

    async def move(self, source: str, target: str) -> None:
        self._wait(self._sure.move(source, target))
