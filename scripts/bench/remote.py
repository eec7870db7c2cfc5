"""Writes from a store and a mount that are 20 ms away, under faults, and on a Dask cluster."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench.harness import (
    SCRIPTS,
    SHARDKIT,
    Bench,
    footprint,
    images_of,
    peer,
    repeated,
    run,
    serving,
    warm,
)
from bench.writing import ours, rate

SERIAL_ROWS = 150


@contextmanager
def far_store(folder: Path, *options: str | int) -> Iterator[str]:
    with serving([sys.executable, SCRIPTS / "slow_store.py", folder, "--delay-ms", 20, *options]) as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        yield url


def requests(url: str) -> dict[str, int]:
    with urllib.request.urlopen(f"{url}/_counts") as answer:
        return json.load(answer)


def _total(url: str) -> int:
    return sum(count for kind, count in requests(url).items() if kind != "bytes")


def _lines(bench: Bench) -> tuple[Path, int]:
    return repeated(bench.corpus("lines", bench.rows(100_000)), rows := bench.rows(50_000)), rows


def _serial(bench: Bench, manifest: Path, root: str | Path) -> float:
    bench.clear()
    return float(run(peer("remote_peers", "serial", repeated(manifest, SERIAL_ROWS), root, bench.out)))


def _digest(bench: Bench) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(bench.out.glob("*.tfrecord")))).hexdigest()


def _store_race(bench: Bench, kind: str, protocol: str) -> None:
    manifest = repeated(bench.corpus(kind, bench.rows(300_000)), rows := bench.rows(50_000))
    timed = partial(rate, bench, rows=rows, prepare=partial(warm, images_of(manifest)))
    with far_store(manifest.parent) as url:
        root = {"S3": "s3://data", "HTTP": f"{url}/data"}[protocol]
        command = ours(bench, manifest, "--root", root)
        contenders = {"`shardkit write`": partial(timed, command)}
        if protocol == "S3":
            contenders["tuned s3fs"] = partial(timed, peer("remote_peers", "s3fs", manifest, root, bench.out))
        contenders["`exists`, then read"] = partial(_serial, bench, manifest, root)
        bench.race(f"Write {rows:,} `{kind}` from {protocol}, 20 ms away", "rows/s", contenders)
        requests(url)
        timed(command)
        print(f"\nRequests an image: {_total(url) / rows:.4f}")


def store(bench: Bench) -> None:
    for kind in bench.crops:
        _store_race(bench, kind, "S3")
    _store_race(bench, bench.crops[0], "HTTP")


def check(bench: Bench) -> None:
    manifest = bench.corpus("lines", rows := bench.rows(100_000))
    command = [*SHARDKIT, "check", manifest, "--root", "s3://data", "--quiet"]
    with far_store(manifest.parent) as url:
        run(command)
        print(f"\nRequests to check {rows:,} rows in one prefix: {_total(url)}")
        commands = {"`shardkit check`": command, "s3fs `find`": peer("remote_peers", "list", manifest, "s3://data")}
        contenders = {name: partial(rate, bench, one, rows) for name, one in commands.items()}
        bench.race(f"Check {rows:,} rows on S3, 20 ms away", "rows/s", contenders)


def mount(bench: Bench) -> None:
    manifest, rows = _lines(bench)
    (point := bench.folder / "mount").mkdir(exist_ok=True)
    with subprocess.Popen([sys.executable, SCRIPTS / "slow_mount.py", manifest.parent, point, "--delay-ms", "20"]):
        try:
            while not point.is_mount():
                time.sleep(0.1)
            timed = partial(rate, bench, rows=rows, prepare=partial(warm, images_of(manifest)))
            contenders = {
                "`shardkit write`": partial(timed, ours(bench, manifest, "--root", point)),
                "128 threads on each core": partial(timed, peer("remote_peers", "threads", manifest, point, bench.out)),
                "one at a time": partial(_serial, bench, manifest, point),
            }
            bench.race(f"Write {rows:,} `lines` from a mount, 20 ms away", "rows/s", contenders)
        finally:
            run(["fusermount3", "-uz", point])


def faults(bench: Bench) -> None:
    manifest, rows = _lines(bench)
    rate(bench, ours(bench, manifest), rows)
    expected = _digest(bench)
    print(f"\nWrite {rows:,} `lines` from S3 under faults\n")
    for name, options in (
        ("one request in 50 fails", ["--fail-every", 50]),
        ("and the store is down for 15 s half way", ["--fail-every", 50, "--down-after", rows // 2, "--down-for", 15]),
    ):
        with far_store(manifest.parent, *options):
            speed = rate(bench, ours(bench, manifest, "--root", "s3://data"), rows)
        print(f"- {name}: {rows / speed:.1f} s, same bytes: {_digest(bench) == expected}")
    bench.clear()
    command = ours(bench, manifest, "--root", "s3://data")
    with far_store(manifest.parent, "--down-after", rows // 2):
        started = time.perf_counter()
        status = subprocess.run(command, capture_output=True).returncode
        print(f"- the store stays down: exit {status} after {time.perf_counter() - started:.0f} s in all")
    with far_store(manifest.parent) as url:
        run(command)
        print(f"- the rerun makes {_total(url):,} requests, same bytes: {_digest(bench) == expected}")


@contextmanager
def dask_cluster(scratch: Path) -> Iterator[tuple[str, list[subprocess.Popen]]]:
    """Yield the address of a scheduler on loopback, and its two workers."""
    from distributed import Client

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, local = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    worker = ["worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", scratch]
    with ExitStack() as stack:
        processes = []
        for arguments in ["scheduler", "--port", str(port)], worker, worker:
            command = [sys.executable, "-m", "dask", *arguments, *local]
            processes.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, processes[1:]


def cluster(bench: Bench) -> None:
    from shardkit.writing.schedule import TASK_ROWS

    manifest, rows = _lines(bench)
    crops = bench.corpus(bench.crops[0], bench.rows(300_000))
    rate(bench, ours(bench, manifest), rows)
    expected = _digest(bench)
    with far_store(manifest.parent), dask_cluster(bench.folder / "dask") as (address, workers):
        print("\nDask, 2 workers\n")
        costs = []
        for count in (sizes := (bench.rows(300_000), bench.rows(1_500_000))):
            bench.clear()
            warm(images_of(crops))
            started = time.perf_counter()
            busy = footprint(ours(bench, repeated(crops, count), "--cluster", address))[1]
            costs.append((busy, time.perf_counter() - started))
        tasks = (sizes[1] - sizes[0]) / TASK_ROWS
        driver, worker = (costs[1][0] - costs[0][0]) / tasks, 2 * (costs[1][1] - costs[0][1]) / tasks
        print(f"- For a task of {TASK_ROWS:,} local crops: driver {driver * 1e3:.1f} ms, worker {worker * 1e3:.0f} ms")
        print(f"- So the driver is the limit at {worker / driver:.0f} workers")
        command = list(map(str, ours(bench, manifest, "--root", "s3://data", "--cluster", address)))
        print(f"- {rows:,} `lines` from S3: {rate(bench, command, rows):,.0f} rows/s")
        bench.clear()
        with subprocess.Popen(command) as process:
            while len(list(bench.out.glob("*/*/*.part"))) < 10 and process.poll() is None:
                time.sleep(0.05)
            workers[0].kill()
        print(f"- With one worker killed: exit {process.returncode}, same bytes: {_digest(bench) == expected}")


SUITES = [store, check, mount, faults, cluster]
