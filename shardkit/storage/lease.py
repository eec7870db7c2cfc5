"""One writer to a folder, on any store.

A writer puts a lease file of its own in the folder and then looks for others, so of two that
start together at least one sees the other. A lease is void once its process is known to be
dead, or once its heartbeat has stood still. No clocks are compared.
"""

import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from shardkit.errors import OutputError, ShardkitError
from shardkit.runtime.display import logger
from shardkit.storage.base import PRIVATE, TEMPORARY, Store

FOLDER = f"{PRIVATE}/locks"
BEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0

_held_here: set[str] = set()


class Lease(NamedTuple):
    store: Store
    name: str

    def confirm(self) -> None:
        """Raise unless the lease still stands. Workers ask before they publish, as they may outlive their run."""
        if not self.store.exists(self.name):
            raise OutputError(f"another writer has taken over {self.store}, or the folder is gone; this run stops.")


def _process_table() -> str:
    """Name the place in which this process's id holds. Containers and machines may well share a host name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return f"booted at {psutil.boot_time():.0f}"


def _is_running(name: str, owner: dict[str, Any]) -> bool | None:
    """Say whether a lease's process is at work, if this machine can tell."""
    if (owner.get("host"), owner.get("process_table")) != (socket.gethostname(), _process_table()):
        return None
    try:
        process = psutil.Process(owner["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if abs(process.create_time() - owner["started"]) > 0.1:
            return None
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None
    return process.pid != os.getpid() or name in _held_here


def _is_beating(store: Store, name: str) -> bool:
    logger.info("Waiting up to %.0f s to see whether another writer still works on %s", EXPIRY_SECONDS, store)
    deadline, first = time.monotonic() + EXPIRY_SECONDS, store.get(name + ".beat")
    while time.monotonic() < deadline and store.exists(name):
        time.sleep(BEAT_SECONDS / 4)
        if store.get(name + ".beat") not in (first, None):
            return True
    return False


def _rival(store: Store, own: str) -> str:
    """Describe another live writer, if there is one, and remove void leases."""
    names = [f"{FOLDER}/{name}" for name in store.list(FOLDER) if not f"{FOLDER}/{name}".startswith(own)]
    for name in names:
        if name.endswith(".lease") and (data := store.get(name)):
            owner = json.loads(data)
            running = _is_running(name, owner)
            if running or (running is None and _is_beating(store, name)):
                return f"process {owner['pid']} on {owner['host']}"
    store.remove(names)
    return ""


def _beat(lease: Lease, stop: threading.Event) -> None:
    # The beat has a file of its own: rewriting the lease could bring back one that was just revoked.
    while not stop.wait(BEAT_SECONDS):
        with suppress(ShardkitError):
            lease.store.put(lease.name + ".beat", uuid.uuid4().bytes, durable=False)


@contextmanager
def hold(store: Store) -> Iterator[Lease]:
    """Be the folder's only writer, or raise `OutputError`."""
    lease = Lease(store, f"{FOLDER}/{uuid.uuid4().hex}.lease")
    owner = {
        "host": socket.gethostname(),
        "process_table": _process_table(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }
    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(lease, stop), daemon=True)
    _held_here.add(lease.name)
    try:
        for tries_left in (2, 1, 0):
            store.put(lease.name, json.dumps(owner).encode())
            if not (rival := _rival(store, lease.name)):
                break
            store.remove([lease.name])
            if not tries_left:
                raise OutputError(f"{store} is being written by {rival}. Wait for it, or choose another folder.")
            time.sleep(random.uniform(0.02, 0.2))
        store.clear(TEMPORARY)
        heart.start()
        yield lease
    finally:
        stop.set()
        _held_here.discard(lease.name)
        # A lease that is left behind expires, so a store that is down is not worth waiting for.
        store.retry_seconds = 0
        with suppress(ShardkitError):
            if heart.is_alive():
                heart.join(BEAT_SECONDS)
            if heart.ident and store.exists(lease.name):
                store.clear(TEMPORARY)  # what killed workers left
            store.remove([lease.name + ".beat", lease.name])
            for folder in FOLDER, TEMPORARY, PRIVATE:
                store.prune(folder)
