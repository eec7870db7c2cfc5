"""Real servers on loopback, and the places that they hold."""

import asyncio
import http.server
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import time
import urllib.request
import uuid
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from bench.harness import SCRIPTS, serving
from helpers import tree, wait_until
from shardkit.storage import clients
from shardkit.storage.survey import current_stamps

PASSWORD = "hunter2-secret"
# scripts/test_stores.sh starts servers that are used in earnest, and names them here in place of the stand-ins.
REAL = json.loads(os.environ.get("SHARDKIT_TEST_SERVERS", "{}"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(*arguments, port=None):
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: port is None or is_listening(port))
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def s3_server():
    if "s3" in REAL:
        yield REAL["s3"]
        return
    with running("-m", "moto.server", "-H", "127.0.0.1", "-p", port := free_port(), port=port):
        yield f"http://127.0.0.1:{port}"


# The emulator's downloads lack the header in which GCS tells the generation.
_GCS_EMULATOR = """
import sys
from gcp_storage_emulator.handlers import objects

def download(request, response, storage, *rest, plain=objects.download, **options):
    plain(request, response, storage, *rest, **options)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]

objects.download = download
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), True, "bucket").run()
"""


@pytest.fixture(scope="session")
def gcs_server():
    with running("-c", _GCS_EMULATOR, port := free_port(), port=port):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def azure_server():
    """Returns a connection string."""
    return REAL["az"]


@pytest.fixture(scope="session")
def ssh_server(tmp_path_factory):
    """Yields the port, and a known_hosts file that has the server's key."""
    import asyncssh

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("ada", PASSWORD)

    async def listen():
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Login, server_host_keys=[key], sftp_factory=True)

    key, loop = asyncssh.generate_private_key("ssh-ed25519"), asyncio.new_event_loop()
    port = loop.run_until_complete(listen()).get_port()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    known = tmp_path_factory.mktemp("ssh") / "known_hosts"
    known.write_bytes(f"[127.0.0.1]:{port} ".encode() + key.export_public_key())
    return port, str(known)


class _Scripted(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.requests.append(self)
        self.server.script(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Connection": "close"} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class _ScriptedServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *arguments):
        """A client that gives up a request is no error."""


@pytest.fixture
def scripted():
    """Starts a web server that hands each request to a function. It has a `url`, `requests`, and an event `ended`."""
    clients._clients.clear()  # or a port that comes again would get what was learnt about another server
    with ExitStack() as stack:

        def start(script):
            server = stack.enter_context(_ScriptedServer(("127.0.0.1", 0), _Scripted))
            server.script, server.requests, server.ended = script, [], threading.Event()
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.ended.set)
            return server

        yield start


@dataclass
class SlowStore:
    url: str

    @property
    def s3(self):
        return {"endpoint_url": self.url}

    def counts(self):
        """The requests since the last call."""
        with urllib.request.urlopen(f"{self.url}/_counts") as answer:
            return {"GET": 0, "HEAD": 0, "LIST": 0, "bytes": 0} | json.load(answer)


@pytest.fixture
def slow_store():
    """Starts a server that shows a folder as the bucket `data`, and over HTTP."""
    with ExitStack() as stack:
        yield lambda folder, *options: SlowStore(
            stack.enter_context(serving([sys.executable, SCRIPTS / "slow_store.py", folder, "--delay-ms", 1, *options]))
        )


@pytest.fixture
def slow_mount(tmp_path):
    if not os.access("/dev/fuse", os.W_OK) or not shutil.which("fusermount3"):
        pytest.skip("needs FUSE")
    point = tmp_path / "mount"
    point.mkdir()

    @contextmanager
    def mounted(folder, delay):
        with running(SCRIPTS / "slow_mount.py", folder, point, "--delay-ms", delay) as process:
            try:
                wait_until(lambda: os.path.ismount(point), 20)
                yield point, process
            finally:
                process.kill()
                subprocess.run(["fusermount3", "-uz", point], capture_output=True)

    return mounted


def stamps_read(root, names):
    found = [0] * len(names)
    for first, contents in root.read_neighbours(names):
        if isinstance(contents, list):
            assert len(contents.stamps) == len(contents)
            found[first : first + len(contents)] = contents.stamps
    return found


def stamps_now(root, names):
    batches = list(current_stamps(root, lambda: [names[:3], names[3:]], len(names)))
    assert [batch.dtype for batch in batches] == [np.int64] * 2
    return np.concatenate(batches).tolist()


@dataclass
class Place:
    url: str
    options: dict = field(default_factory=dict)
    files: object = None  # returns what is there, through another client than ours
    put: object = None  # writes files (names to bytes), likewise
    suffix: str = ""

    def __truediv__(self, name):
        return f"{self.url}/{name}{self.suffix}"


def _bucket(endpoint):
    import boto3

    client, bucket = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)

    def put(files):
        for name, data in files.items():
            client.put_object(Bucket=bucket, Key=f"top/{name}", Body=data)

    def read():
        keys = [one["Key"] for one in client.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return {key[4:]: client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    return Place(f"s3://{bucket}/top", {"endpoint_url": endpoint}, read, put)


def _gcs_folder(endpoint):
    from gcsfs.core import GCSFileSystem

    options, top = {"endpoint_url": endpoint, "token": "anon"}, f"bucket/{uuid.uuid4().hex}"
    fs = GCSFileSystem(**options, use_listings_cache=False)

    def put(files):
        for name, data in files.items():
            fs.pipe_file(f"{top}/{name}", data)

    def read():
        return {name[len(top) + 1 :]: fs.cat_file(name) for name in fs.find(top)}

    return Place(f"gs://{top}", options, read, put)


def _container(connection_string):
    from azure.storage.blob import ContainerClient

    client = ContainerClient.from_connection_string(connection_string, uuid.uuid4().hex)
    client.create_container()

    def put(files):
        for name, data in files.items():
            client.upload_blob(f"top/{name}", data, overwrite=True)

    def read():
        return {name[4:]: client.download_blob(name).readall() for name in client.list_blob_names()}

    return Place(f"az://{client.container_name}/top", {"connection_string": connection_string}, read, put)


def _on_disk(kind, folder, fixture):
    folder.mkdir()
    ages = itertools.count(3600, -2)

    def put(files, age=None):
        """Each call's files get a later time that is long past, as some stores tell only whole seconds."""
        moment = time.time() - (next(ages) if age is None else age)
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
            os.utime(folder / name, (moment, moment))

    if kind == "http":
        return Place(fixture("slow_store")(folder).url + "/data", put=put)
    if kind == "sftp" and "sftp" in REAL:
        return Place(f"{REAL['sftp']['url']}{folder}", REAL["sftp"]["options"], lambda: tree(folder), put)
    if kind == "sftp":
        port, known = fixture("ssh_server")
        options = {"known_hosts": known, "client_keys": None, "config": None}
        return Place(f"sftp://ada:{PASSWORD}@127.0.0.1:{port}{folder}", options, lambda: tree(folder), put)
    if kind in ("zip", "tar"):
        archive = Path(f"{folder}[1].{kind}")

        def pack(files):
            put(files)
            archive.unlink(missing_ok=True)
            with zipfile.ZipFile(archive, "w") if kind == "zip" else tarfile.open(archive, "w") as packed:
                for name in tree(folder):
                    (packed.write if kind == "zip" else packed.add)(folder / name, f"top/{name}")

        return Place(f"{kind}://top", put=pack, suffix=f"::{archive}")
    return Place(str(folder), {}, lambda: tree(folder), put)


@pytest.fixture
def place(request, tmp_path):
    """Returns a function that puts files (names to bytes) in a new folder of some kind of store."""

    def make(kind, files=None):
        if kind == "s3":
            made = _bucket(request.getfixturevalue("s3_server"))
        elif kind == "az":
            made = _container(request.getfixturevalue("azure_server"))
        elif kind == "gs":
            made = _gcs_folder(request.getfixturevalue("gcs_server"))
        else:
            made = _on_disk(kind, tmp_path / uuid.uuid4().hex, request.getfixturevalue)
        made.put(files or {})
        return made

    return make
