"""Take a path or URL apart, once. From then on, names are literal."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from shardkit.errors import UsageError
from shardkit.redaction import redact

URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
ALIASES = {"s3a": "s3", "gcs": "gs", "https": "http", "ssh": "sftp", "local": "file", "abfs": "az", "abfss": "az"}
BUCKETS = ("s3", "gs", "az")
# These are never the outer link of a chain, so '::' in them is part of a name.
ENDPOINTS = ("file", "http", "sftp", *BUCKETS)
_URL_CHARACTERS = "%/:?=&@[]!$'()*+,;~"


def encode_url(url: str) -> str:
    """Escape what a URL may not hold, and leave the rest, signature included, as it is."""
    if not url.isascii() and (host := urlsplit(url).hostname) and not host.isascii():
        url = url.replace(host, host.encode("idna").decode(), 1)
    return quote(url, _URL_CHARACTERS)


@dataclass(frozen=True)
class Address:
    protocol: str
    origin: str  # "s3://", "https://user@host:1"
    path: str  # for http, as the URL spells it
    query: str = ""
    inner: Address | None = None  # the archive itself

    @classmethod
    def parse(cls, location: str | os.PathLike[str]) -> Address:
        text = os.fspath(location)
        if not text:
            raise UsageError("a path is empty; write . for the current folder")
        if isinstance(location, os.PathLike) and re.match(r"(s3|gs|https?|sftp):/[^/]", text):
            raise UsageError(
                f"{redact(text.replace(':/', '://', 1))}: give a URL as a string, since Path drops a slash"
            )
        if chained := re.match(r"(\w+)::(?=\w+://)", text):  # simplecache::s3://...
            inner = cls.parse(text[chained.end() :])
            return cls(chained[1], "", inner.path, inner=inner)
        found = URL.match(text)
        scheme, rest = (found[1].lower(), text[found.end() :]) if found else ("file", text)
        protocol = ALIASES.get(scheme, scheme)
        if protocol == "file":
            return cls(protocol, "", os.path.abspath(os.path.expanduser(rest)))
        before_query = text.partition("?")[0]
        if protocol in ENDPOINTS and "@" not in rest.partition("/")[0] and redact(before_query) != before_query:
            raise UsageError(f"{redact(text)}: write a slash in a password as %2F, or pass it as a storage option")
        if protocol in BUCKETS:
            return cls._in_bucket(protocol, scheme, rest)
        if protocol in ("zip", "tar"):
            path, _, target = rest.partition("::")
            if not target:
                raise UsageError(
                    f"name the archive too, as in {protocol}://images::data.{protocol}; got {redact(text)}"
                )
            path = posixpath.normpath("/" + path.lstrip("/")).rstrip("/")
            return cls(protocol, f"{protocol}://", path, inner=cls.parse(target))
        if protocol not in ENDPOINTS:
            return cls._foreign(protocol, text)
        host, rest = re.split("(?=[/?])|$", rest, maxsplit=1)
        path, mark, query = rest.partition("?") if protocol == "http" else (rest, "", "")
        return cls(protocol, f"{scheme}://{host}", path.rstrip("/"), mark + query)

    @classmethod
    def _in_bucket(cls, protocol: str, scheme: str, rest: str) -> Address:
        """The path starts with the bucket, which on Azure may be `container@account`."""
        host, _, path = rest.partition("/")
        if "@" in host and (protocol != "az" or ":" in host):
            raise UsageError(
                f"{redact(f'{scheme}://{rest}')}: a bucket's keys go in the environment or in storage options"
            )
        if protocol != "az":
            return cls(protocol, f"{protocol}://", rest.rstrip("/"))
        if "." in host and "@" not in host:  # an account's host, since a container's name has no dot
            return cls(protocol, f"{scheme}://{host}/", path.rstrip("/"))
        return cls(protocol, f"{scheme}://", rest.rstrip("/"))

    @classmethod
    def _foreign(cls, protocol: str, text: str) -> Address:
        import fsspec

        try:
            path = fsspec.core.strip_protocol(text).rstrip("/")
        except (ValueError, ImportError) as error:
            raise UsageError(f"cannot use {redact(text)}: {error}") from None
        url = text.rstrip("/")
        return cls(protocol, url.removesuffix(path) if url.endswith(path) else f"{protocol}://", path)

    @property
    def is_archive(self) -> bool:
        return self.protocol in ("zip", "tar")

    @property
    def url(self) -> str:
        if self.inner is None:
            return self.origin + self.path + self.query
        if self.is_archive:
            return f"{self.origin}{self.path.lstrip('/')}::{self.inner.url}"
        return f"{self.protocol}::{replace(self.inner, path=self.path).url}"

    @property
    def account(self) -> str:
        """The host of an Azure account, if the URL names one."""
        if self.protocol != "az":
            return ""
        return self.origin.partition("://")[2].rstrip("/") or self.path.partition("/")[0].partition("@")[2]

    @property
    def login(self) -> dict[str, Any]:
        user, _, place = self.origin.partition("://")[2].rpartition("@")
        try:
            parts = urlsplit("//" + place)
            # As it is spelled, since the aliases in ~/.ssh/config tell capitals from small letters.
            host = re.sub(r":[0-9]*$", "", place).strip("[]")
            found = {"host": host, "port": parts.port}
        except ValueError as error:
            raise UsageError(f"cannot use {redact(self.url)}: {error}") from None
        found |= zip(("username", "password"), map(unquote, user.split(":", 1)), strict=False)
        return {name: value for name, value in found.items() if value}

    def parent(self) -> tuple[Address, str]:
        """Split a file's address. A signed URL stays whole as the name, since its signature fits no other file."""
        folder, _, name = self.path.rpartition("/")
        if self.protocol == "http":
            return replace(self, path=folder, query=""), self.url
        if self.protocol == "file" and not folder:
            folder = "/"
        return replace(self, path=folder), name

    def join(self, name: str) -> str:
        """Return the path by which a client knows a name."""
        if self.protocol == "http" and URL.match(name):
            return encode_url(name)
        base = self.path
        if name.startswith("/"):
            base, name = base.partition("/")[0] if self.protocol in BUCKETS else "", name.lstrip("/")
        if self.protocol == "http":
            base, name = quote(base, _URL_CHARACTERS), quote(name)
        path = f"{base}/{name}" if name else base
        if "./" in name or "//" in name:  # an object store would take these as part of the key
            path = posixpath.normpath(path)
        return self.origin + path + self.query if self.protocol == "http" else path
