"""Folders that the operating system shows: disks, and network mounts. Reads take as few calls as can be."""

import errno
import io
import mmap
import os
import resource
import stat
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from shardkit.errors import Fault, OutputError, StorageError
from shardkit.runtime.machine import spare_descriptors
from shardkit.storage.base import PRIVATE, TEMPORARY, ByteRange, Outcomes, Store
from shardkit.storage.stamps import Contents, Status, disk_stamps
from shardkit.storage.window import ALONE, TooLarge, Transfer, Window, in_threads

_FAULTS = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP), Fault.MISSING),
    **dict.fromkeys((errno.EACCES, errno.EPERM), Fault.FORBIDDEN),
    **dict.fromkeys((errno.EISDIR, errno.ESPIPE), Fault.NOT_A_FILE),
}
_READ = os.O_RDONLY | os.O_NONBLOCK  # or a named pipe would wait for ever
_SIZE = attrgetter("st_size")
_BATCH = 96
_MOST_AHEAD = 20
_BATCH_BYTES = 2_000_000
_blocks_read = -1
_FLUSH_BYTES = 2_000_000
_FAR = 0.0005  # seconds; a call that waits longer has crossed a network or moved a disk head
_FEW_FILES = 12
_PROBES = 4
_MAX_THREADS = 128
_SILENT_SECONDS = 5
_NETWORKS = ("nfs", "cifs", "smb", "fuse.", "lustre", "ceph", "9p", "afs", "gpfs", "beegfs", "wekafs", "davfs")


class _Opened(NamedTuple):
    positions: Sequence[int]  # a range, unless some files of the batch did not open
    fds: list[int]


def _outcome(error: OSError) -> Fault | OSError:
    return _FAULTS.get(error.errno or 0, error)


def _pread(fd: int, start: int, size: int) -> bytes:
    data = os.pread(fd, size, start)
    while len(data) < size and (more := os.pread(fd, size - len(data), start + len(data))):
        data += more
    return data


def _contents(fd: int, transfer: Transfer = ALONE) -> Contents | Fault | OSError:
    """Read an open file."""
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            return Fault.NOT_A_FILE
        transfer.admit(status.st_size)
        return Contents([_pread(fd, 0, status.st_size)], disk_stamps([status]))
    except OSError as error:
        return _outcome(error)
    except MemoryError:
        return Fault.OUT_OF_MEMORY
    except TooLarge:
        return Fault.FILE_TOO_LARGE


def _with_file[T](path: str, read: Callable[[int], T]) -> T | Fault | OSError:
    try:
        fd = os.open(path, _READ)
        try:
            return read(fd)
        finally:
            os.close(fd)
    except OSError as error:
        return _outcome(error)


def read_file(path: str, transfer: Transfer = ALONE) -> Contents | Fault | OSError:
    return _with_file(path, partial(_contents, transfer=transfer))


def read_range(span: ByteRange, transfer: Transfer = ALONE) -> bytes | Fault | OSError:
    path, start, stop = span
    return _with_file(path, partial(_pread, start=start, size=stop - start))


def file_status(path: str, transfer: Transfer = ALONE) -> Status | Fault | OSError:
    try:
        status = os.stat(path)
    except OSError as error:
        return _outcome(error)
    return Status(status.st_size, *disk_stamps([status])) if stat.S_ISREG(status.st_mode) else Fault.NOT_A_FILE


def _each[T](function: Callable[..., T], *columns: Iterable[Any]) -> list[T | Fault | OSError]:
    """As `map`, whose loop runs in C, with a failed call's outcome in its place."""
    results: list[T | Fault | OSError] = []
    calls = map(function, *columns, strict=False)
    while True:
        try:
            results.extend(calls)
            return results
        except OSError as error:
            results.append(_outcome(error))


def _reads_from_disk() -> bool:
    """Say whether this process has waited for a disk since it last asked. Files that are in memory need no hints."""
    global _blocks_read
    before, _blocks_read = _blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    return _blocks_read != before


def _open_batch(paths: Sequence[str], first: int, advise: bool) -> tuple[_Opened, list[tuple[int, Any]]]:
    """Return the files that opened, and the positions and outcomes of the others."""
    outcomes: list[Any] = _each(os.open, paths, repeat(_READ))
    opened, failed = _Opened(range(first, first + len(paths)), outcomes), []
    if set(map(type, outcomes)) != {int}:
        failed = [(position, fd) for position, fd in enumerate(outcomes, first) if type(fd) is not int]
        positions = [position for position, fd in enumerate(outcomes, first) if type(fd) is int]
        opened = _Opened(positions, [outcomes[position - first] for position in positions])
    if advise and hasattr(os, "posix_fadvise"):
        _each(os.posix_fadvise, opened.fds, repeat(0), repeat(0), repeat(os.POSIX_FADV_WILLNEED))
    return opened, failed


def _read_batch(opened: _Opened) -> Iterable[tuple[int, Contents | Fault | OSError]]:
    """Read small files all at once, and anything else one by one."""
    positions, fds = opened
    with suppress(OSError):
        statuses = list(map(os.fstat, fds))
        sizes = list(map(_SIZE, statuses))
        if fds and sum(sizes) <= _BATCH_BYTES:
            contents = Contents(map(os.pread, fds, sizes, repeat(0)), disk_stamps(statuses))
            if list(map(len, contents)) == sizes:
                is_run = isinstance(positions, range)
                return [(positions[0], contents)] if is_run else zip(positions, contents.apart(), strict=True)
    return zip(positions, map(_contents, fds), strict=True)


def _close_batch(opened: _Opened) -> None:
    fds = opened.fds
    if fds and max(fds) - min(fds) == len(fds) - 1:
        os.closerange(min(fds), max(fds) + 1)
    else:
        _each(os.close, fds)


def _most_open() -> int:
    return max(2, spare_descriptors() // 2)


def read_ahead(paths: Sequence[str]) -> Outcomes[Contents]:
    """Read in order, while the kernel already fetches the next batches. Four times as fast on a cold disk."""
    batches: deque[_Opened] = deque()
    # Enough to keep the disk busy while the caller decodes.
    most_open = _most_open()
    size = min(_BATCH, most_open // 2)
    deepest = min(most_open // size - 1, _MOST_AHEAD)
    warm_for = 0
    try:
        for start in range(0, len(paths), size):
            warm_for = 0 if _reads_from_disk() else warm_for + 1
            opened, failed = _open_batch(paths[start : start + size], start, advise=warm_for < 3)
            batches.append(opened)
            yield from failed
            while len(batches) > (deepest if warm_for < 3 and start + size < len(paths) else 0):
                yield from _read_batch(batches[0])
                _close_batch(batches.popleft())
    finally:
        for opened in batches:
            _close_batch(opened)


def read_spans(folder: str, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> list[bytes] | None:
    """Read scattered records with each file opened once. Return None if anything is amiss."""
    found: list[bytes] = []
    files = len(set(names))
    most_open = files if files <= _FEW_FILES else min(_most_open(), 2 * _BATCH)
    step = len(names) if files <= most_open else most_open
    for piece in (slice(first, first + step) for first in range(0, len(names), step)):
        distinct = list(set(names[piece]))
        opened, failed = _open_batch([f"{folder}/{name}" for name in distinct], 0, advise=False)
        try:
            if failed:
                return None
            fds = list(map(dict(zip(distinct, opened.fds, strict=True)).__getitem__, names[piece]))
            if _reads_from_disk() and hasattr(os, "posix_fadvise"):
                _each(os.posix_fadvise, fds, starts[piece], sizes[piece], repeat(os.POSIX_FADV_WILLNEED))
            found += map(os.pread, fds, sizes[piece], starts[piece], strict=False)
        except OSError:
            return None
        finally:
            _close_batch(opened)
    return found if list(map(len, found)) == sizes else None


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

    def sub(self, folder: str) -> LocalStore:
        return LocalStore(self.path(folder))

    def scratch_folder(self) -> str:
        return self.path(PRIVATE)

    def _paths(self, names: Sequence[str]) -> list[str]:
        prefix = self.url + "/"
        return [name if name and name[0] == "/" else prefix + name for name in names]

    def _by_latency[T](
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

    def _read(self, names: Sequence[str]) -> Outcomes[Contents]:
        return self._by_latency(read_file, self._paths(names), read_ahead)

    def _status(self, names: Sequence[str]) -> Outcomes[Status]:
        return self._by_latency(file_status, self._paths(names))

    def _ranges(self, ranges: Sequence[ByteRange]) -> Outcomes[bytes]:
        return self._by_latency(read_range, [(f"{self.url}/{name}", start, stop) for name, start, stop in ranges])

    def spans(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[bytes | Fault]:
        return read_spans(self.url, names, starts, sizes) or super().spans(names, starts, sizes)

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
