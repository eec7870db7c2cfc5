"""Real servers on loopback, and the places that they hold."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import urllib.request
import uuid
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bench.harness import SCRIPTS, serving
from helpers import tree, wait_until

PASSWORD = "hunter2-secret"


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
    with running("-m", "moto.server", "-H", "127.0.0.1", "-p", port := free_port(), port=port):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def gcs_server():
    port = free_port()
    start = f"from gcp_storage_emulator.server import create_server as c; c('127.0.0.1', {port}, True, 'bucket').run()"
    with running("-c", start, port=port):
        yield f"http://127.0.0.1:{port}"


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


@dataclass
class Place:
    url: str
    options: dict = field(default_factory=dict)
    files: object = None  # returns what is there, through another client than ours
    suffix: str = ""

    def __truediv__(self, name):
        return f"{self.url}/{name}{self.suffix}"


def _bucket(endpoint, files):
    import boto3

    client, bucket = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    for name, data in files.items():
        client.put_object(Bucket=bucket, Key=f"top/{name}", Body=data)

    def read():
        keys = [one["Key"] for one in client.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return {key[4:]: client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    return Place(f"s3://{bucket}/top", {"endpoint_url": endpoint}, read)


def _gcs_folder(endpoint, files):
    from gcsfs.core import GCSFileSystem

    options, top = {"endpoint_url": endpoint, "token": "anon"}, f"bucket/{uuid.uuid4().hex}"
    fs = GCSFileSystem(**options, use_listings_cache=False)
    for name, data in files.items():
        fs.pipe_file(f"{top}/{name}", data)
    return Place(f"gs://{top}", options, lambda: {name[len(top) + 1 :]: fs.cat_file(name) for name in fs.find(top)})


@pytest.fixture
def place(request, tmp_path):
    """Returns a function that puts files (names to bytes) in a new folder of some kind of store."""

    def make(kind, files=None):
        files, folder = files or {}, tmp_path / uuid.uuid4().hex
        if kind in ("s3", "gs"):
            return (_bucket if kind == "s3" else _gcs_folder)(
                request.getfixturevalue({"s3": "s3_server", "gs": "gcs_server"}[kind]), files
            )
        folder.mkdir()
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        if kind == "http":
            return Place(request.getfixturevalue("slow_store")(folder).url + "/data")
        if kind == "sftp":
            port, known = request.getfixturevalue("ssh_server")
            options = {"known_hosts": known, "client_keys": None, "config": None}
            return Place(f"sftp://ada:{PASSWORD}@127.0.0.1:{port}{folder}", options, lambda: tree(folder))
        if kind in ("zip", "tar"):
            archive = Path(f"{folder}[1].{kind}")
            with zipfile.ZipFile(archive, "w") if kind == "zip" else tarfile.open(archive, "w") as packed:
                for name in files:
                    (packed.write if kind == "zip" else packed.add)(folder / name, f"top/{name}")
            return Place(f"{kind}://top", suffix=f"::{archive}")
        return Place(str(folder), {}, lambda: tree(folder))

    return make
