#!/usr/bin/env python3
"""Start OpenSSH, SeaweedFS and Azurite on 127.0.0.1, run pytest with the given arguments, and stop them.

scripts/test_stores.sh puts the programs on PATH. tests/servers.py reads their addresses from SHARDKIT_TEST_SERVERS.
"""

import base64
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

HOST = "127.0.0.1"
S3_KEY = "testing"  # as in tests/conftest.py
START_SECONDS = 90


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def server(command: list[Any], port: int, folder: Path, **environment: str) -> Iterator[None]:
    """Run a server until the block ends. It must listen on nothing but loopback."""
    name, log = Path(command[0]).name, folder / "log"
    with log.open("w") as output:
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        hosts = {one.laddr.ip for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
        if hosts != {HOST}:
            sys.exit(f"{name} listens on {sorted(hosts)}")
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            for one in *process.children(recursive=True), process:
                with suppress(psutil.NoSuchProcess):
                    one.kill()
        process.wait()


@contextmanager
def openssh(folder: Path) -> Iterator[dict[str, Any]]:
    [port] = free_ports(1)
    for key in "host", "user":
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"[{HOST}]:{port} {(folder / 'host.pub').read_text()}")
    settings = {
        "ListenAddress": f"{HOST}:{port}",
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "user.pub",
        "AuthenticationMethods": "publickey",
        "StrictModes": "no",  # or it would refuse a key below a temporary folder
        "PidFile": "none",
        "Subsystem": "sftp internal-sftp",
        "ForceCommand": "internal-sftp",
        "DisableForwarding": "yes",
    }
    (folder / "config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # which the system's service would make
    with server([shutil.which("sshd"), "-D", "-e", "-f", folder / "config"], port, folder):
        files = {"known_hosts": str(folder / "known_hosts"), "key_filename": str(folder / "user")}
        options = files | {"config": None, "agent_path": None}
        yield {"url": f"sftp://{getpass.getuser()}@{HOST}:{port}", "options": options}


@contextmanager
def seaweedfs(folder: Path) -> Iterator[str]:
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "tests", "credentials": [{"accessKey": S3_KEY, "secretKey": S3_KEY}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    settings = ports | {
        "ip": HOST,
        "ip.bind": HOST,
        "dir": folder,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 1000,  # each bucket takes several
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    with server(
        ["weed", "server", *(f"-{name}={value}" for name, value in settings.items())], ports["s3.port"], folder
    ):
        yield f"http://{HOST}:{ports['s3.port']}"


@contextmanager
def azurite(folder: Path) -> Iterator[str]:
    [port], key = free_ports(1), base64.b64encode(b"a key for tests").decode()
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = ["azurite-blob", "--blobHost", HOST, "--blobPort", port, *flags]
    with server(command, port, folder, AZURITE_ACCOUNTS=f"tests:{key}"):
        yield f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};BlobEndpoint=http://{HOST}:{port}/tests"


def main() -> int:
    with ExitStack() as stack:
        found = {}
        for kind, start in ("sftp", openssh), ("s3", seaweedfs), ("az", azurite):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            found[kind] = stack.enter_context(start(folder))
        environment = os.environ | {"SHARDKIT_TEST_SERVERS": json.dumps(found)}
        return subprocess.run([sys.executable, "-m", "pytest", *sys.argv[1:]], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
