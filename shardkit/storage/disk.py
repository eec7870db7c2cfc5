"""Read files through the operating system with as few calls, and as little waiting, as can be."""

import errno
import os
import resource
import stat
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from shardkit.errors import Fault
from shardkit.runtime.arrays import T
from shardkit.storage.base import ByteRange
from shardkit.storage.files import Neighbours, Outcomes
from shardkit.storage.window import Admit, Refused, refuse_too_large

_FAULTS = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP), Fault.MISSING),
    **dict.fromkeys((errno.EACCES, errno.EPERM), Fault.FORBIDDEN),
    **dict.fromkeys((errno.EISDIR, errno.ESPIPE), Fault.NOT_A_FILE),
}
_READ = os.O_RDONLY | os.O_NONBLOCK  # or a named pipe would wait for ever
_BATCH = 96  # at least two batches are open at once, and macOS allows 256 files
_MOST_AHEAD = 20
_BATCH_BYTES = 2_000_000
_blocks_read = -1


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


def _contents(fd: int, admit: Admit = refuse_too_large) -> bytes | Fault | OSError:
    """Read an open file."""
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            return Fault.NOT_A_FILE
        admit(status.st_size)
        return _pread(fd, 0, status.st_size)
    except OSError as error:
        return _outcome(error)
    except MemoryError:
        return Fault.OUT_OF_MEMORY
    except Refused as refusal:
        if refusal.fault is None:
            raise
        return refusal.fault


def _with_file(path: str, read: Callable[[int], T]) -> T | Fault | OSError:
    try:
        fd = os.open(path, _READ)
        try:
            return read(fd)
        finally:
            os.close(fd)
    except OSError as error:
        return _outcome(error)


def read_file(path: str, admit: Admit = refuse_too_large) -> bytes | Fault | OSError:
    return _with_file(path, partial(_contents, admit=admit))


def read_range(span: ByteRange, admit: Admit = refuse_too_large) -> bytes | Fault | OSError:
    path, start, stop = span
    return _with_file(path, partial(_pread, start=start, size=stop - start))


def file_size(path: str, admit: Admit = refuse_too_large) -> int | Fault | OSError:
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


def _read_batch(opened: _Opened) -> Iterable[tuple[int, bytes | Neighbours[bytes] | Fault | OSError]]:
    """Read small files all at once, and anything else one by one."""
    positions, fds = opened
    with suppress(OSError):
        sizes = list(map(os.lseek, fds, repeat(0), repeat(os.SEEK_END)))
        if sum(sizes) <= _BATCH_BYTES:
            contents = Neighbours(map(os.pread, fds, sizes, repeat(0)))
            if list(map(len, contents)) == sizes:
                is_run = isinstance(positions, range)
                return [(positions[0], contents)] if is_run else zip(positions, contents, strict=True)
    return zip(positions, map(_contents, fds), strict=True)


def _close_batch(opened: _Opened) -> None:
    fds = opened.fds
    if fds and max(fds) - min(fds) == len(fds) - 1:
        os.closerange(min(fds), max(fds) + 1)
    else:
        _each(os.close, fds)


def read_ahead(paths: Sequence[str]) -> Outcomes[bytes]:
    """Read in order, while the kernel already fetches the next batches. Four times as fast on a cold disk."""
    batches: deque[_Opened] = deque()
    # Enough to keep the disk busy while the caller decodes, within half of the descriptors allowed.
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    deepest = _MOST_AHEAD if limit < 0 else min(max(limit // 2 // _BATCH - 1, 1), _MOST_AHEAD)
    warm_for = 0
    try:
        for start in range(0, len(paths), _BATCH):
            warm_for = 0 if _reads_from_disk() else warm_for + 1
            opened, failed = _open_batch(paths[start : start + _BATCH], start, advise=warm_for < 3)
            batches.append(opened)
            yield from failed
            while len(batches) > (deepest if warm_for < 3 and start + _BATCH < len(paths) else 0):
                yield from _read_batch(batches[0])
                _close_batch(batches.popleft())
    finally:
        for opened in batches:
            _close_batch(opened)


def read_spans(folder: str, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> list[bytes] | None:
    """Read scattered records with each file opened once. Return None if anything is amiss."""
    found: list[bytes] = []
    step = len(names) if len(set(names)) <= 2 * _BATCH else 2 * _BATCH
    for piece in (slice(first, first + step) for first in range(0, len(names), step)):
        distinct = list(set(names[piece]))
        opened, failed = _open_batch([f"{folder}/{name}" for name in distinct], 0, advise=False)
        try:
            if failed:
                return None
            fds = list(map(dict(zip(distinct, opened.fds, strict=True)).__getitem__, names[piece]))
            if _reads_from_disk() and hasattr(os, "posix_fadvise"):
                _each(os.posix_fadvise, fds, starts[piece], sizes[piece], repeat(os.POSIX_FADV_WILLNEED))
            found += map(os.pread, fds, sizes[piece], starts[piece])
        except OSError:
            return None
        finally:
            _close_batch(opened)
    return found if list(map(len, found)) == sizes else None
