"""Deadlines, refusals, pauses and renewed credentials, on every kind of client."""

import asyncio
import base64
import hashlib
import json
import math
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
import pytest

import shardkit
from helpers import encoded, pixels, rejects, write
from servers import stamps_now, stamps_read
from shardkit.errors import Fault, ManifestError, StorageError, UsageError
from shardkit.storage import Root, base, connect, remote, window
from shardkit.storage.address import Address
from shardkit.storage.failures import http_outcome

IMAGE = encoded(pixels(0))
HEADERS = {"ETag": '"1"', "Last-Modified": "Fri, 01 Jan 2021 00:00:00 GMT", "x-ms-blob-type": "BlockBlob"}
KINDS = ["http", "s3", "gs", "az"]


def location(kind, server):
    """Return the URL of a folder that a scripted server stands for, and its options."""
    if kind == "http":
        return f"{server.url}/top", {}
    azure = f"AccountName=ada;AccountKey={base64.b64encode(b'a key').decode()};BlobEndpoint={server.url}/ada"
    options = {"s3": {"endpoint_url": server.url}, "gs": {"endpoint_url": server.url, "token": "anon"}}
    return f"{kind}://top", options.get(kind, {"connection_string": azure})


def name_of(request):
    return unquote(urlsplit(request.path).path.rpartition("/")[2])


def send(request, data):
    """Answer a request for a file as any of the stores would."""
    if request.path.startswith("/storage/v1/"):
        return request.reply(200, json.dumps({"size": len(data), "generation": "1"}).encode())
    if not (request.headers["Range"] or request.headers["x-ms-range"]):
        return request.reply(200, data, HEADERS)
    if not data:
        return refuse(request, 416, "InvalidRange")
    return request.reply(206, data, HEADERS | {"Content-Range": f"bytes 0-{len(data) - 1}/{len(data)}"})


def refuse(request, status, code, headers=None):
    body = f"<Error><Code>{code}</Code><Message>as scripted</Message></Error>".encode()
    request.reply(status, body, {"x-ms-error-code": code, "Content-Type": "application/xml"} | (headers or {}))


def listing(folder, names):
    (folder / "m.txt").write_text("".join(f"{name}\tword\n" for name in names))
    return folder / "m.txt"


@pytest.fixture
def impatient(monkeypatch):
    def patch(seconds):
        monkeypatch.setattr(remote, "SILENT_SECONDS", seconds)
        monkeypatch.setattr(window, "SLOWEST", math.inf)

    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "0")
    return patch


def opened(store):
    with store.open("a") as file:
        return file.read()


CALLS = [
    lambda store: store.get("a"),
    lambda store: store.exists("a"),
    lambda store: store.ranges([("a", 0, 9)]),
    opened,
    lambda store: store.list(),
    lambda store: store.put("a", bytes(8_000_000)),  # more than the sockets hold
    lambda store: store.move([("a", "b")]),
    lambda store: store.remove(["a"]),
]


def assert_all_give_up(store, calls, impatient):
    for call in calls:
        impatient(30)
        store.warm_up()
        impatient(0.05)
        with pytest.raises(StorageError, match="no answer for"):
            call(store)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_call_to_a_silent_store_ends(scripted, impatient, kind):
    server = scripted(lambda request: server.ended.wait())
    assert_all_give_up(connect(*location(kind, server)), CALLS[:4] if kind == "http" else CALLS, impatient)


@pytest.mark.parametrize("stuck", ["login", "blocking", "asynchronous"])
def test_every_call_to_a_silent_foreign_store_ends(impatient, stuck, request):
    ended = threading.Event()
    request.addfinalizer(ended.set)

    class Blocking(fsspec.AbstractFileSystem):
        def __init__(self, **options):
            super().__init__(**options)
            if stuck == "login":
                ended.wait()

        def wait(self, *arguments, **options):
            ended.wait()

        info = ls = open = put_file = rm_file = wait

    class Asynchronous(fsspec.asyn.AsyncFileSystem):
        async def wait(self, *arguments, **options):
            await asyncio.Event().wait()

        _info = _ls = _cat_file = _put_file = _rm_file = wait

    protocol = f"x{uuid.uuid4().hex[:8]}"
    fsspec.register_implementation(protocol, Asynchronous if stuck == "asynchronous" else Blocking)
    store = connect(f"{protocol}://top")
    if stuck == "login":
        impatient(0.05)
        with pytest.raises(StorageError, match="no answer for"):
            store.get("a")
    else:
        assert_all_give_up(store, CALLS, impatient)


@pytest.mark.slow
def test_slow_transfers_outlast_the_deadline(scripted, impatient):
    piece, steps, received = bytes(1_000_000), 30, []

    def trickle(request):
        if name_of(request) == "quick":
            send(request, b"")
            return
        if request.command == "GET":
            request.reply(200, headers=HEADERS | {"Content-Length": steps * len(piece)})
        for _ in range(steps):
            time.sleep(0.1)
            request.wfile.write(piece) if request.command == "GET" else request.rfile.read(len(piece))
        if request.command == "PUT":
            received.append(len(request.rfile.read(int(request.headers["Content-Length"]) - steps * len(piece))))
            request.reply(200)

    server = scripted(trickle)
    web, bucket = (connect(*location(kind, server)) for kind in ("http", "s3"))
    assert web.get("quick") == bucket.get("quick") == b""
    impatient(2)
    calls = [lambda: len(web.get("a")), lambda: len(bucket.get("a")), lambda: bucket.put("a", piece * (steps + 10))]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda call: call(), calls)) == [30_000_000, 30_000_000, None]
    assert received == [10_000_000]


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [
        *(("http", status, "") for status in (400, 401, 451)),
        ("s3", 403, "InvalidObjectState"),
        ("s3", 400, "InvalidRequest"),
        ("gs", 400, ""),
        ("az", 409, "BlobArchived"),
    ],
)
def test_a_refused_file_among_good_ones_is_a_reject(scripted, tmp_path, out, kind, status, code):
    server = scripted(lambda one: refuse(one, status, code) if name_of(one) == "0.jpg" else send(one, IMAGE))
    root, options = location(kind, server)
    manifest = listing(tmp_path, [f"{number}.jpg" for number in range(6)])
    assert write(manifest, out, root=root, storage_options=options, max_bad="50%").written == 5
    assert [(one["path"], one["reason"]) for one in rejects(out)] == [("0.jpg", "refused")]


def test_a_refusal_is_not_believed_while_good_files_are_refused_too(scripted, monkeypatch):
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "0.1")
    store = connect(scripted(lambda request: request.reply(401)).url)
    with pytest.raises(StorageError, match="good was there before and now gives 'HTTP 401"):
        list(store.read(["a"], ["good"]))


def test_a_store_that_refuses_everything_fails_at_once_with_its_reason(scripted, tmp_path, out, monkeypatch):
    monkeypatch.setattr(base.Backoff, "wait", lambda *_: pytest.fail("it waited"))
    root = scripted(lambda request: request.reply(401)).url
    manifest = listing(tmp_path, [f"{number}.jpg" for number in range(12)])
    for call in (
        lambda: write(manifest, out, root=root, max_bad="100%"),
        lambda: write(f"{root}/m.txt", out),
        lambda: shardkit.check(manifest, root=root, quiet=True),
        lambda: shardkit.stat(["0.jpg"], root=root),
        lambda: shardkit.open(root),
    ):
        with pytest.raises(StorageError, match="HTTP 401 Unauthorized"):
            call()
    bucket = connect(*location("s3", scripted(lambda request: refuse(request, 400, "AccessControlListNotSupported"))))
    with pytest.raises(StorageError, match="refuses a: AccessControlListNotSupported"):
        bucket.put("a", b"")


@pytest.mark.parametrize("kind", ["http", "s3", "az"])
def test_a_pause_that_the_store_asks_for_is_kept(scripted, monkeypatch, kind):
    pauses = []
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append))
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "60")
    server = scripted(lambda one: send(one, b"x") if pauses else refuse(one, 429, "Busy", {"Retry-After": 40}))
    names = [str(number) for number in range(30)]
    assert dict(connect(*location(kind, server)).read(names)) == dict.fromkeys(range(30), b"x")
    assert pauses == [40]
    assert len(server.requests) <= 30 + 16  # the first 8, which S3 tries through both of its clients
    pauses.clear()
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "39")
    with pytest.raises(StorageError, match="asks for a pause of 40 s"):
        connect(*location(kind, server)).get("a")


def test_a_pause_until_a_date(monkeypatch):
    monkeypatch.setattr("shardkit.storage.failures.time", SimpleNamespace(time=lambda: 1000))
    assert http_outcome(503, "", formatdate(1025, usegmt=True)).seconds == 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "code"), [(400, "ExpiredToken"), (403, "InvalidAccessKeyId"), (403, "AccessDenied")]
)
def test_renewed_keys_are_picked_up(scripted, tmp_path, monkeypatch, status, code):
    def save(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=testing\n")

    def check_key(request):
        if valid not in request.headers["Authorization"]:
            if renews_by_itself:
                save(valid)
            return refuse(request, status, code)
        return send(request, b"x")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "60")
    monkeypatch.setattr(base, "_RENEW_SECONDS", 0)
    place, renews_by_itself = location("s3", scripted(check_key)), False
    for valid in "FIRST", "SECOND":  # between two calls
        save(valid)
        assert connect(*place).get("a") == b"x"
    valid, renews_by_itself = "THIRD", True  # within a call
    assert dict(connect(*place).read(["a"], ["good"])) == {0: b"x"}


def test_a_failed_download_from_gcs_is_tried_again_and_a_mistyped_one_is_missing(scripted, out):
    def flaky(request):
        if name_of(request) != "a":
            return request.reply(404)
        return request.reply(401) if len(server.requests) == 1 else send(request, b"whole")

    server = scripted(flaky)
    url, options = location("gs", server)
    assert opened(connect(url, options)) == b"whole"
    with pytest.raises(ManifestError, match="no such file"):
        write(f"{url}/typo.txt", out, storage_options=options)


def test_s3_uploads_carry_a_checksum_that_every_store_knows(scripted):
    def put(request):
        bodies.append(request.rfile.read(int(request.headers["Content-Length"])))
        request.reply(200)

    server, bodies = scripted(put), []
    connect("s3://top", {"endpoint_url": server.url, "region_name": "eu-west-3"}).put("a", b"data")
    [request] = server.requests
    assert bodies == [b"data"]
    assert base64.b64decode(request.headers["Content-MD5"]) == hashlib.md5(b"data").digest()
    assert not [name for name in request.headers if "checksum" in name.lower() or "trailer" in name.lower()]
    assert "/eu-west-3/s3/" in request.headers["Authorization"]


def test_a_bucket_that_lists_in_no_order_and_has_no_start_after(scripted):
    names = sorted(map(str, range(1500)), key=lambda name: name[::-1])

    def directory_bucket(request):
        query = dict(parse_qsl(urlsplit(request.path).query))
        if "list-type" not in query:
            return send(request, b"abc")
        if "start-after" in query:
            return refuse(request, 501, "NotImplemented")
        first = int(query.get("continuation-token", 0))
        date = "<LastModified>2021-01-01T00:00:00Z</LastModified>"
        page = "".join(f"<Contents><Key>{name}</Key><Size>3</Size>{date}</Contents>" for name in names[first:][:1000])
        more = "" if first else "<IsTruncated>true</IsTruncated><NextContinuationToken>1000</NextContinuationToken>"
        return request.reply(200, f"<ListBucketResult>{page}{more}</ListBucketResult>".encode())

    server = scripted(directory_bucket)
    assert shardkit.stat(names, root="s3://top", storage_options={"endpoint_url": server.url}) == [3] * 1500
    assert sum(request.command == "HEAD" for request in server.requests) <= 16


@pytest.mark.parametrize(
    "url",
    [
        "az://top/d",
        "abfs://top/d",
        "abfss://top@ada.dfs.core.windows.net/d",
        "abfs://ada.dfs.core.windows.net/top/d",
    ],
)
def test_azure_as_a_root_and_in_rows(scripted, url):
    files = {"/ada/top/d/h#1?.jpg": b"one", "/ada/top/d/empty": b""}

    def blobs(request):
        path = unquote(request.path)
        return send(request, files[path]) if path in files else refuse(request, 404, "BlobNotFound")

    _, options = location("az", scripted(blobs))
    assert Address.parse(url).url == url
    root, names = Root(connect(url, options), options), ["h#1?.jpg", "empty", "gone", f"{url}/h#1?.jpg"]
    assert dict(root.read(names)) == {0: b"one", 1: b"", 2: Fault.MISSING, 3: b"one"}
    stamp = stamps_read(root, names)[0]
    assert stamps_now(root, names)[::3] == [stamp, stamp] != [0, 0]


def test_azure_keeps_the_account_of_a_url(scripted):
    _, options = location("az", scripted(lambda request: send(request, b"")))
    with pytest.raises(UsageError, match="names the Azure account bob"):
        connect("abfss://top@bob.dfs.core.windows.net/d", options).get("a")
    # Setting a client up makes no request.
    client = connect("abfss://top@bob.dfs.core.windows.net/d", {"account_key": "a2V5"})._client()
    assert client.fs.account_name == "bob"
