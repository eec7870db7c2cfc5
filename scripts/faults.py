#!/usr/bin/env python3
"""Disturb writes at random moments. After the rerun, each must have the bytes of an undisturbed one.

    faults.py [--rounds 200] [--seed 0] [--first 0]

Meanwhile the dataset is opened again and again, and must be the old one, the new one, or refused.
It starts an S3 server and a web server on loopback. Needs the `dev` extra.
"""

import argparse
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import boto3
import psutil

import shardkit
from bench.harness import SCRIPTS, run, serving, stay_on_loopback
from bench.relay import Relay
from shardkit.errors import DatasetError, StorageError

FAULTS = ("kill", "kill a worker", "ctrl-c", "full disk", "store errors", "outage", "second writer")
CASES = list(product(("tfrecord", "webdataset"), ("local", "s3"), ("write", "overwrite", "append"), FAULTS))
Files = dict[str, bytes]
S3_SERVER = """
import logging, time, moto.server
logging.disable()
server = moto.server.ThreadedMotoServer("127.0.0.1", 0, False)
server.start()
print(server.get_host_and_port()[1], flush=True)
time.sleep(10**6)
"""


class Folder:
    def __init__(self, path: Path) -> None:
        self.url, self.options = str(path), {}

    def files(self) -> Files:
        return {
            str(file.relative_to(self.url)): file.read_bytes() for file in Path(self.url).rglob("*") if file.is_file()
        }

    def reset(self, files: Files) -> None:
        shutil.rmtree(self.url, ignore_errors=True)
        for name, data in files.items():
            Path(self.url, name).parent.mkdir(parents=True, exist_ok=True)
            Path(self.url, name).write_bytes(data)


class Bucket:
    """Reached directly. Only the writer goes through the relay."""

    def __init__(self, port: int) -> None:
        self.url, self.options = "s3://out/set", {"endpoint_url": f"http://127.0.0.1:{port}"}
        self._client = boto3.client("s3", **self.options)
        self._client.create_bucket(Bucket="out")

    def _keys(self) -> list[str]:
        return [one["Key"] for one in self._client.list_objects_v2(Bucket="out").get("Contents", [])]

    def files(self) -> Files:
        return {key[4:]: self._client.get_object(Bucket="out", Key=key)["Body"].read() for key in self._keys()}

    def reset(self, files: Files) -> None:
        for key in self._keys():
            self._client.delete_object(Bucket="out", Key=key)
        for name, data in files.items():
            self._client.put_object(Bucket="out", Key=f"set/{name}", Body=data)


Place = Folder | Bucket


def view(place: Place, split: str) -> int | None:
    """Return a hash of a whole split as a reader gets it, or None if it is refused."""
    with suppress(DatasetError, StorageError):
        return hash(tuple(shardkit.open(place.url, split, storage_options=place.options)))
    return None


@contextmanager
def observed(place: Place, allowed: set[int | None]) -> Iterator[None]:
    seen, stop = list[int | None](), threading.Event()

    def look() -> None:
        while not stop.wait(0.02 if isinstance(place, Folder) else 0.4):
            seen.append(-1)  # stays if the reader crashes
            seen[-1] = view(place, random.choice(["train", "val"]))

    (thread := threading.Thread(target=look)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert set(seen) <= allowed | {None}, "a reader got a wrong dataset"


@dataclass
class Undisturbed:
    before: Files
    after: Files
    views: set[int | None]
    seconds: float


class Rig(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        run([sys.executable, SCRIPTS / "make_corpus.py", "words", folder / "images", 500])
        rows = (folder / "images/manifest.txt").read_text().splitlines(keepends=True)
        rows[::90] = [f"gone/{number}.jpg\tx\n" for number in range(len(rows[::90]))]
        (folder / "old.txt").write_text("".join(rows[:200]))
        (folder / "new.txt").write_text("".join(rows))
        s3 = int(self.enter_context(serving([sys.executable, "-c", S3_SERVER])))
        web = self.enter_context(
            serving([sys.executable, SCRIPTS / "slow_store.py", folder / "images", "--delay-ms", 1])
        )
        self.relays = [self.enter_context(Relay(port)) for port in (s3, int(web.rpartition(":")[2]))]
        self.places: dict[str, Place] = {"local": Folder(folder / "out"), "s3": Bucket(s3)}
        self._known: dict[tuple[object, ...], Undisturbed] = {}

    def command(self, manifest: str, format: str, place: str, is_far: bool, *options: str) -> list[str]:
        root = f"{self.relays[1].url}/data" if is_far else self.folder / "images"
        words = [
            sys.executable,
            "-m",
            "shardkit",
            "write",
            self.folder / manifest,
            self.places[place].url,
            "--root",
            root,
        ]
        words += ["--format", format, "--shard-size", 120, "--holdout", "val=10%", "--workers", 2, "--quiet", *options]
        return list(map(str, [*words, "--storage-option", f"s3.endpoint_url={self.relays[0].url}"]))

    def undisturbed(self, format: str, where: str, is_far: bool, job: str) -> tuple[list[str], Undisturbed]:
        command = self.command("new.txt", format, where, is_far, *[f"--{job}"] * (job != "write"))
        if (key := (format, where, is_far, job)) not in self._known:
            (place := self.places[where]).reset({})
            if job != "write":
                run(self.command("old.txt", format, where, is_far))
            before, views, started = place.files(), {view(place, "train"), view(place, "val")}, time.monotonic()
            run(command)
            seconds = time.monotonic() - started
            self._known[key] = Undisturbed(
                before, place.files(), views | {view(place, "train"), view(place, "val")}, seconds
            )
        return command, self._known[key]

    def disturb(self, command: list[str], fault: str, moment: float, pick: random.Random) -> int:
        """Run a command with a fault, and return its exit status."""
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        process, family = psutil.Popen(command, **options), []
        time.sleep(moment)
        with suppress(psutil.Error, ProcessLookupError):
            family = process.children(recursive=True)
            if fault == "kill":
                process.kill()
            elif fault == "kill a worker" and family:
                pick.choice(family).kill()
            elif fault == "ctrl-c":
                os.killpg(process.pid, signal.SIGINT)
            elif fault == "full disk":
                limit = pick.choice([0, 3000, 100_000])
                for one in process, *family:
                    one.rlimit(resource.RLIMIT_FSIZE, (limit, limit))
        if fault == "second writer":
            second = subprocess.run(command, **options)
            assert second.returncode == 0 or "being written" in second.stderr, second.stderr
        if fault in ("store errors", "outage"):
            for relay in self.relays:
                relay.fail(1 if fault == "outage" else 0.03, pick.choice([0.5, 30]) if fault == "outage" else 30)
        message = process.communicate(timeout=100)[1]
        for relay in self.relays:
            relay.fail(0, 0)
        assert "Traceback" not in message, message
        deadline = time.monotonic() + 5
        while alive := [one for one in family if _is_alive(one)]:
            assert time.monotonic() < deadline, f"{alive} outlived their parent"
            time.sleep(0.05)
        assert fault != "store errors" or not process.returncode, message
        return process.returncode

    def round(self, number: int, seed: int) -> tuple[str, bool]:
        """Return the fault, and whether it stopped the run."""
        format, where, job, fault = random.Random(f"{seed}/{number // len(CASES)}").sample(CASES, len(CASES))[
            number % len(CASES)
        ]
        pick, place = random.Random(f"{seed}/round/{number}"), self.places[where]
        command, known = self.undisturbed(format, where, where == "local" and fault in ("store errors", "outage"), job)
        moment = pick.uniform(0.15, max(0.2, known.seconds))  # Python itself is up by then
        print(f"{number}: {job}, {format}, {where}: {fault} at {moment:.2f} s", end="", flush=True)
        place.reset(known.before)
        with observed(place, known.views):
            status = self.disturb(command, fault, moment, pick)
            print(f", status {status}", flush=True)
            if status:
                run(command)
        files = place.files()
        assert files == known.after, sorted(
            name for name in files | known.after if files.get(name) != known.after.get(name)
        )
        return fault, bool(status)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in ("rounds", 200), ("seed", 0), ("first", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    stay_on_loopback()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or, as a background job, its children would be deaf
    os.environ["SHARDKIT_RETRY_SECONDS"] = "2"
    with Rig() as rig:
        results = Counter(rig.round(number, args.seed) for number in range(args.first, args.first + args.rounds))
    for fault in FAULTS:
        print(f"{fault}: {results[fault, True] + results[fault, False]} rounds, {results[fault, True]} stopped")
    print(f"All {args.rounds} rounds ended in the bytes of an undisturbed run.")


if __name__ == "__main__":
    main()
