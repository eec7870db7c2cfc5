"""Folders that the operating system shows: disks, and network mounts that look like them."""

import io
import mmap
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import psutil

from shardkit.errors import Fault, OutputError, StorageError
from shardkit.runtime.arrays import T
from shardkit.storage import disk
from shardkit.storage.base import PRIVATE, TEMPORARY, ByteRange, Store
from shardkit.storage.files import Outcomes
from shardkit.storage.window import Window, in_threads

_FLUSH_BYTES = 2_000_000
_FAR = 0.0005  # seconds; a call that waits longer has crossed a network or moved a disk head
_FEW_FILES = 12
_PROBES = 4
_MAX_THREADS = 128
_SILENT_SECONDS = 5
_NETWORKS = ("nfs", "cifs", "smb", "fuse.", "lustre", "ceph", "9p", "afs", "gpfs", "beegfs", "wekafs", "davfs")


@lru_cache(maxsize=64)
def _is_network_mount(folder: str) -> bool:
    """Such a mount may stop answering, and only a thread can be walked away from."""
    mounts = [
        one for one in psutil.disk_partitions(all=True) if f"{folder}/".startswith(one.mountpoint.rstrip("/") + "/")
    ]
    kind = max(reversed(mounts), key=lambda one: len(one.mountpoint)).fstype if mounts else ""
    return kind == "fuse" or (kind.startswith(_NETWORKS) and "overlay" not in kind)


@lru_cache(maxsize=64)
def _window(folder: str, call: object) -> Window:
    return Window(_MAX_THREADS)


class _Streamed(io.FileIO):
    """A file that starts for the disk while it is written, so that the closing sync is short.

    The pages that have arrived are freed, which leaves the page cache to the images.
    """

    _unflushed = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unflushed += count
        if self._unflushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            self._unflushed = 0
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return count


class LocalStore(Store):
    is_local = True

    def __init__(self, folder: str) -> None:
        super().__init__(os.path.abspath(folder))

    def path(self, name: str) -> str:
        return os.path.join(self.url, name)

    def sub(self, folder: str) -> "LocalStore":
        return LocalStore(self.path(folder))

    def scratch_folder(self) -> str:
        return self.path(PRIVATE)

    def _paths(self, names: Sequence[str]) -> list[str]:
        prefix = self.url + "/"
        return [name if name[:1] == "/" else prefix + name for name in names]

    def _by_latency(
        self,
        call: Callable[..., T | Fault | OSError],
        items: Sequence[Any],
        nearby: Callable[[Sequence[Any]], Outcomes[T]] | None = None,
    ) -> Outcomes[T]:
        """Make calls in threads on a network mount, or if each of the first few waits. Else make them here."""
        done, waits = 0, _PROBES if _is_network_mount(self.url) else 0
        while done < len(items) and waits < _PROBES:
            started = time.perf_counter() - time.thread_time()
            outcome = call(items[done])
            waited = time.perf_counter() - time.thread_time() - started
            yield done, outcome
            done += 1
            if waited > _FAR:
                waits += 1
            elif not isinstance(outcome, Fault) or done > 100:  # a mount may know from memory that a file is absent
                break
        rest = items[done:]
        if waits == _PROBES:
            outcomes = in_threads(call, rest, _window(self.url, call), max(self.retry_seconds, _SILENT_SECONDS))
        else:
            outcomes = nearby(rest) if nearby else (pair for pair in enumerate(map(call, rest)))
        with closing(outcomes):
            for position, later in outcomes:
                yield position + done, later

    def _read(self, names: Sequence[str]) -> Outcomes[bytes]:
        return self._by_latency(disk.read_file, self._paths(names), disk.read_ahead)

    def _stat(self, names: Sequence[str]) -> Outcomes[int]:
        return self._by_latency(disk.file_size, self._paths(names))

    def _ranges(self, ranges: Sequence[ByteRange]) -> Outcomes[bytes]:
        return self._by_latency(disk.read_range, [(f"{self.url}/{name}", start, stop) for name, start, stop in ranges])

    def spans(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[bytes | Fault]:
        return disk.read_spans(self.url, names, starts, sizes) or super().spans(names, starts, sizes)

    def mapped(self, name: str) -> mmap.mmap | None:
        with suppress(OSError, ValueError), self.open(name) as file:
            return None if _is_network_mount(self.url) else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None

    def open(self, name: str) -> IO[bytes]:
        return open(self.path(name), "rb")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError.of(str(self), error) from None

    @contextmanager
    def create(self, name: str, *, durable: bool = True) -> Iterator[IO[bytes]]:
        target, temporary = Path(self.path(name)), Path(self.url, TEMPORARY, uuid.uuid4().hex)
        with self._writing():
            temporary.parent.mkdir(parents=True, exist_ok=True)
            try:
                with io.BufferedWriter((_Streamed if durable else io.FileIO)(temporary, "xb"), 1 << 16) as file:
                    yield file
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(temporary, target)
            except BaseException:
                temporary.unlink(missing_ok=True)
                raise
            if durable:
                _sync_folder(target.parent)

    def list(self, folder: str = "") -> list[str]:
        return [name.rstrip("/") for name in self.scan(folder)]

    def scan(self, folder: str = "") -> Iterator[str]:
        try:
            with os.scandir(self.path(folder)) as entries:
                yield from (entry.name + "/" if entry.is_dir() else entry.name for entry in entries)
        except FileNotFoundError:
            return
        except NotADirectoryError:
            raise StorageError(
                f"{self.path(folder) if os.path.isdir(self.url) else self} is a file, or under one. Give a folder."
            ) from None
        except OSError as error:
            raise StorageError(f"cannot list the folder {self.path(folder).rstrip('/')}: {error.strerror}") from None

    def remove(self, names: Sequence[str]) -> None:
        def unlink(name: str) -> None:
            Path(self.path(name)).unlink(missing_ok=True)

        # Freeing a large file's cached pages takes a core's time. The pool starts no thread until it has a task.
        with self._writing(), ThreadPoolExecutor(4) as pool:
            each = pool.map if len(names) > _FEW_FILES else map
            deque(each(unlink, names), 0)

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.path(folder))

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        with self._writing():
            for source, target in pairs:
                with suppress(FileNotFoundError):
                    os.replace(self.path(source), self.path(target))
            for folder in {Path(self.path(target)).parent for _, target in pairs}:
                _sync_folder(folder)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some mounts cannot
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
