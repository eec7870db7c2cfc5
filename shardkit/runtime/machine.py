"""What this machine has, and which other processes are using it. Nothing here touches one."""

import errno
import math
import os
import resource
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from shardkit.runtime.display import human_size, printable

_BUSY_CORES, _BUSY_DISK, _MEMORY_SHARE = 0.2, 5_000_000, 0.1
CONTROL_GROUP = Path("/sys/fs/cgroup")


def _cpu_quota() -> float:
    """Return the cores that a container may use, from its control group of version 2 or 1."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):  # where there is no quota, the file says "max"
            quota, period = map(int, " ".join((CONTROL_GROUP / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


def all_cores() -> int:
    """Return the cores of the machine, or of its container's quota."""
    return math.ceil(min(os.cpu_count() or 1, _cpu_quota()))


def usable_cores() -> int:
    """Return the cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, _cpu_quota()))


def spare_descriptors() -> int:
    """Return how many more files this process may open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    try:
        return limit - len(os.listdir("/dev/fd"))
    except OSError as error:
        return 0 if error.errno == errno.EMFILE else limit


def memory_at_hand() -> int:
    """Return the most memory that this process could still get, within its own limits and its container's."""
    most = psutil.virtual_memory().available + psutil.swap_memory().free
    used = psutil.Process().memory_info()
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            most = min(most, int((CONTROL_GROUP / name).read_text()) - used.rss)
    for kind, size in (resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", used.rss)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            most = min(most, limit - size)
    return int(most)


@dataclass(frozen=True)
class Competitor:
    pid: int
    name: str
    cores: float
    memory: int
    disk: int  # bytes a second

    def __str__(self) -> str:
        uses = [f"{self.cores:.1f} cores", f"{human_size(self.memory)} of memory"]
        if self.disk >= _BUSY_DISK:
            uses.append(f"{human_size(self.disk)}/s of disk")
        return f"{self.name} (pid {self.pid}): {', '.join(uses)}"


def _usage(pids: Collection[int]) -> dict[int, tuple[float, int, int]]:
    """Return each process's CPU seconds, bytes of disk traffic and resident memory."""
    found = {}
    for pid in pids:
        with suppress(psutil.Error):
            process, traffic = psutil.Process(pid), 0
            with suppress(psutil.AccessDenied, AttributeError, NotImplementedError):  # not every system tells
                traffic = sum(process.io_counters()[2:4])
            found[pid] = sum(process.cpu_times()[:2]), traffic, process.memory_info().rss
    return found


def _name(pid: int) -> str:
    """A program and its script. Other arguments may be secrets."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        scripts = [os.path.basename(word) for word in process.cmdline()[1:3] if word.endswith((".py", ".sh"))]
        return printable(" ".join([process.name(), *(name for name in scripts[:1] if "=" not in name)]))[:80]
    return "a process that has ended"


def measure(seconds: float, workers: Collection[int] = ()) -> tuple[float, list[Competitor]]:
    """Return the cores that this process and its workers use, and the others that use much CPU, memory or disk."""
    before, started = _usage(psutil.pids()), time.monotonic()
    time.sleep(seconds)
    elapsed, own, others = time.monotonic() - started, 0.0, []
    large = _MEMORY_SHARE * psutil.virtual_memory().total
    for pid, (busy, traffic, memory) in _usage(before).items():
        cores, disk = (busy - before[pid][0]) / elapsed, int((traffic - before[pid][1]) / elapsed)
        if not cores:
            disk = 0  # it is the traffic of a child that has just ended
        if pid == os.getpid() or pid in workers:
            own += cores
        elif cores >= _BUSY_CORES or disk >= _BUSY_DISK or memory >= large:
            others.append(Competitor(pid, _name(pid), round(cores, 2), memory, disk))
    return own, sorted(others, key=lambda one: (-one.cores, -one.memory))


def is_crowded(competitors: list[Competitor]) -> bool:
    return sum(one.cores for one in competitors) >= 0.35 * usable_cores()


def crowding(competitors: list[Competitor]) -> str:
    """Return a sentence on the other processes, if they take much of the CPU."""
    if not is_crowded(competitors):
        return ""
    used = sum(one.cores for one in competitors)
    return f"Other processes use {used:.1f} of {usable_cores()} cores, most of all {competitors[0]}. "
