"""Folders that the operating system shows: disks, and network mounts that look like them."""

import errno
import io
import os
import resource
import stat
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import repeat
from pathlib import Path
from typing import IO, Any, cast

from shardkit.errors import Fault, OutputError, StorageError
from shardkit.storage.base import MAX_FILE_BYTES, TEMPORARY, Attempt, Range, Store, T
from shardkit.storage.window import in_threads

_FAULTS = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP), Fault.MISSING),
    **dict.fromkeys((errno.EACCES, errno.EPERM), Fault.FORBIDDEN),
    **dict.fromkeys((errno.EISDIR, errno.ESPIPE), Fault.NOT_A_FILE),
}
_READ = os.O_RDONLY | os.O_NONBLOCK  # or a named pipe would wait for ever
_BATCH = 96  # two batches are open at once, and macOS allows 256 files
_BATCH_BYTES = 2_000_000
_FLUSH_BYTES = 8_000_000
_FAR = 0.0005  # seconds; a call that takes longer has crossed a network or moved a disk head
_THREADS_PER_SECOND = 8000  # enough to keep a core busy at any latency
_MAX_THREADS = 128
_blocks_read = -1


def _outcome(error: OSError) -> Fault | OSError:
    return _FAULTS.get(error.errno or 0, error)


def _pread(fd: int, start: int, size: int) -> bytes:
    data = os.pread(fd, size, start)
    while len(data) < size and (more := os.pread(fd, size - len(data), start + len(data))):
        data += more
    return data


def _contents(fd: int) -> bytes | Fault | OSError:
    """Read an open file."""
    try:
        size = os.lseek(fd, 0, os.SEEK_END)
        if size > MAX_FILE_BYTES:
            return Fault.FILE_TOO_LARGE if stat.S_ISREG(os.fstat(fd).st_mode) else Fault.NOT_A_FILE
        return _pread(fd, 0, size)
    except OSError as error:
        return Fault.NOT_A_FILE if error.errno == errno.EINVAL else _outcome(error)


def _read_file(path: str) -> bytes | Fault | OSError:
    try:
        fd = os.open(path, _READ)
    except OSError as error:
        return _outcome(error)
    try:
        return _contents(fd)
    finally:
        os.close(fd)


def _size(path: str) -> int | Fault | OSError:
    try:
        status = os.stat(path)
    except OSError as error:
        return _outcome(error)
    return status.st_size if stat.S_ISREG(status.st_mode) else Fault.NOT_A_FILE


def _each(function: Callable[..., T], *columns: Iterable[Any]) -> list[T | Fault | OSError]:
    """As `map`, whose loop runs in C, with a failed call's outcome in its place."""
    results: list[T | Fault | OSError] = []
    calls = map(function, *columns)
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


def _open_batch(paths: Sequence[str], first: int, advise: bool) -> tuple[dict[int, int], list[tuple[int, Any]]]:
    """Return descriptors by position, and the outcomes of the files that did not open."""
    opened = dict(enumerate(_each(os.open, paths, repeat(_READ)), first))
    failed = [(position, fd) for position, fd in opened.items() if type(fd) is not int]
    for position, _ in failed:
        del opened[position]
    if advise and hasattr(os, "posix_fadvise"):
        _each(os.posix_fadvise, opened.values(), repeat(0), repeat(0), repeat(os.POSIX_FADV_WILLNEED))
    return cast(dict[int, int], opened), failed


def _read_batch(opened: dict[int, int]) -> Iterator[tuple[int, bytes | Fault | OSError]]:
    """Read small files all at once, and anything else one by one."""
    with suppress(OSError):
        sizes = list(map(os.lseek, opened.values(), repeat(0), repeat(os.SEEK_END)))
        if sum(sizes) <= _BATCH_BYTES:
            contents = list(map(os.pread, opened.values(), sizes, repeat(0)))
            if list(map(len, contents)) == sizes:
                return zip(opened, contents, strict=True)
    return zip(opened, map(_contents, opened.values()), strict=True)


def _close_batch(opened: dict[int, int]) -> None:
    fds = list(opened.values())
    if fds and max(fds) - min(fds) == len(fds) - 1:
        os.closerange(min(fds), max(fds) + 1)
    else:
        _each(os.close, fds)


def _read_ahead(paths: Sequence[str], first: int) -> Attempt[bytes]:
    """Read in order, while the kernel already fetches the next batch. Four times as fast on a cold disk."""
    batches: deque[dict[int, int]] = deque()
    try:
        for start in range(first, len(paths), _BATCH):
            opened, failed = _open_batch(paths[start : start + _BATCH], start, _reads_from_disk())
            batches.append(opened)
            yield from failed
            while len(batches) > (start + _BATCH < len(paths)):
                yield from _read_batch(batches[0])
                _close_batch(batches.popleft())
    finally:
        for opened in batches:
            _close_batch(opened)


def _sizes(paths: Sequence[str], first: int) -> Attempt[int]:
    for position in range(first, len(paths)):
        yield position, _size(paths[position])


def _by_latency(
    paths: Sequence[str],
    call: Callable[[str], T | Fault | OSError],
    nearby: Callable[[Sequence[str], int], Attempt[T]],
) -> Attempt[T]:
    """Time the first few calls. If each waits, make the rest in threads; else leave them to `nearby`."""
    latency, done = 1.0, 0
    while done < min(3, len(paths)) and latency > _FAR:
        started, busy = time.perf_counter(), time.thread_time()
        outcome = call(paths[done])
        if not isinstance(outcome, Fault):  # a mount may know from memory that a file is absent
            latency = min(latency, time.perf_counter() - started - (time.thread_time() - busy))
        yield done, outcome
        done += 1
    if _FAR < latency < 1.0 and done < len(paths):
        threads = min(int(latency * _THREADS_PER_SECOND), _MAX_THREADS)
        yield from in_threads(call, paths, threads, first=done)
    else:
        yield from nearby(paths, done)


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

    def _paths(self, names: Sequence[str]) -> list[str]:
        prefix = self.url + "/"
        return [name if name[:1] == "/" else prefix + name for name in names]

    def _read(self, names: Sequence[str]) -> Attempt[bytes]:
        return _by_latency(self._paths(names), _read_file, _read_ahead)

    def _stat(self, names: Sequence[str]) -> Attempt[int]:
        return _by_latency(self._paths(names), _size, _sizes)

    def _ranges(self, ranges: Sequence[Range]) -> Attempt[bytes]:
        for position, (name, start, stop) in enumerate(ranges):
            try:
                fd = os.open(f"{self.url}/{name}", _READ)
                try:
                    yield position, _pread(fd, start, stop - start)
                finally:
                    os.close(fd)
            except OSError as error:
                yield position, _outcome(error)

    def spans(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[bytes | Fault]:
        """Read scattered records with each file opened once. Anything amiss is left to `ranges`."""
        distinct = list(set(names))
        if len(distinct) > 2 * _BATCH:
            pieces = (slice(start, start + 2 * _BATCH) for start in range(0, len(names), 2 * _BATCH))
            return [data for piece in pieces for data in self.spans(names[piece], starts[piece], sizes[piece])]
        opened, failed = _open_batch(self._paths(distinct), 0, advise=False)
        try:
            with suppress(OSError):
                if not failed:
                    fds = list(map(dict(zip(distinct, opened.values(), strict=True)).__getitem__, names))
                    if _reads_from_disk() and hasattr(os, "posix_fadvise"):
                        _each(os.posix_fadvise, fds, starts, sizes, repeat(os.POSIX_FADV_WILLNEED))
                    found = list(map(os.pread, fds, sizes, starts))
                    if list(map(len, found)) == sizes:
                        return found
        finally:
            _close_batch(opened)
        return super().spans(names, starts, sizes)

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
        try:
            return os.listdir(self.path(folder))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StorageError(f"cannot list the folder {self.path(folder).rstrip('/')}: {error.strerror}") from None

    def remove(self, names: Sequence[str]) -> None:
        # Freeing a large file's cached pages takes a core's time.
        with self._writing(), ThreadPoolExecutor(4) as pool:
            deque(pool.map(lambda name: Path(self.path(name)).unlink(missing_ok=True), names), 0)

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
