"""The LMDB layout of scene-text benchmarks: `image-000000001`, `label-000000001` and `num-samples`."""

import operator
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, islice, repeat
from typing import Any

import numpy as np

from shardkit.errors import Fault, ManifestError, MissingExtra, StorageError
from shardkit.runtime.arrays import Array
from shardkit.runtime.workers import Worker, stop_all
from shardkit.schema.block import Block
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.lines import decode_whole
from shardkit.storage.base import Files, Outcomes
from shardkit.storage.stamps import Contents, Status, content_stamp

_BATCH, _BATCH_BYTES = 1024, 4_000_000  # the pages that a batch has touched leave memory with it
_BLOCK = 16384
_lock = threading.Lock()


class _AlreadyOpen(Exception):
    """The caller's own code has the database open in this process."""


def _in_transaction[T](path: str, look: Callable[[Any], T]) -> T:
    lmdb = MissingExtra.load("lmdb", "Reading LMDB", "lmdb")
    try:
        with lmdb.open(path, subdir=False, readonly=True, lock=False, create=False) as database:
            # Reading past the end of the file would kill the process.
            if os.path.getsize(path) < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
                raise StorageError(f"{path} is cut short. Copy or download it again.")
            with database.begin() as transaction:
                return look(transaction)
    except lmdb.Error as error:
        if "already open" in str(error):
            raise _AlreadyOpen from None
        raise StorageError(f"cannot read {path} as LMDB: {error}") from None


@cache
def _other_process(parent: int) -> Worker:
    """One for each process, so that a fork starts its own. It has nothing to prepare, and ends with its parent."""
    return Worker(pickle.dumps(tuple))


def _values(keys: Sequence[str], transaction: Any) -> list[bytes | None]:
    """Return the values of as many of the first keys as make a batch."""
    found, size = [], 0
    for value in map(transaction.get, map(str.encode, keys)):
        found.append(value)
        if (size := size + len(value or b"")) > _BATCH_BYTES:
            break
    return found


class LmdbFiles(Files):
    """A database, with its keys as the names of files."""

    is_local = True

    def look[T](self, look: Callable[[Any], T]) -> T:
        """Open the database for one call that takes a transaction.

        The library lets a process have it open only once. So threads take turns, and while the caller has it open,
        another process makes the call.
        """
        call = partial(_in_transaction, self.url, look)
        with _lock:
            try:
                return call()
            except _AlreadyOpen:
                pass
            worker = _other_process(os.getpid())
            try:
                result: T = worker.call(pickle.dumps(call))
            except BaseException:  # an answer may still be on its way
                _other_process.cache_clear()
                stop_all([worker])
                raise
            return result

    def _read(self, names: Sequence[str]) -> Outcomes[Contents]:
        at = 0
        while at < len(names):
            values = self.look(partial(_values, names[at : at + _BATCH]))
            for is_missing, run in groupby(values, partial(operator.is_, None)):
                files: list[Any] = list(run)
                if is_missing:
                    yield from zip(range(at, at + len(files)), repeat(Fault.MISSING))
                else:
                    yield at, Contents(files, list(map(content_stamp, files)))
                at += len(files)

    def _status(self, names: Sequence[str]) -> Outcomes[Status]:
        for first, found in self.read_neighbours(names):
            if isinstance(found, Fault):
                yield first, found
            else:
                yield from enumerate(map(Status, map(len, found), found.stamps, strict=True), first)


def _image_keys(numbers: range) -> list[str]:
    """Formatting each one would take as long as reading its label."""
    digits = (
        np.arange(numbers.start, numbers.stop, dtype=np.uint32)[:, None]
        // 10 ** np.arange(9, dtype=np.uint32)[::-1]
        % 10
    )
    keys: Array = np.frombuffer(b"image-000000000 ", np.uint8) + np.pad(digits.astype(np.uint8), [(0, 0), (6, 1)])
    return keys.tobytes().decode().split()


def _labels(numbers: range, transaction: Any) -> list[bytes | None]:
    cursor = transaction.cursor()
    # Stepping from key to key is twice as fast as looking each one up.
    found = cursor.set_key(b"label-%09d" % numbers[0])
    labels = list(islice(cursor.iternext(keys=False), len(numbers))) if found else []
    if cursor.key() == b"label-%09d" % numbers[-1] and len(labels) == len(numbers):
        return labels
    return [transaction.get(b"label-%09d" % number) for number in numbers]


def _block(files: LmdbFiles, numbers: range, encoding: str) -> Block:
    block, labels = Block.of(_image_keys(numbers), [], numbers), files.look(partial(_labels, numbers))
    if None in labels:
        block.reject([at for at, label in enumerate(labels) if label is None], Fault.NO_LABEL)
    if block.faults.all():
        raise ManifestError(f"{files} has no labels from label-{numbers[0]:09d} on, though num-samples counts them.")
    try:
        block.labels[:] = [label.decode(encoding) if label else "" for label in labels]
    except UnicodeError:
        for number, label in zip(numbers, labels, strict=True):
            block.labels.append(decode_whole(label or b"", f"{files}, label-{number:09d}", encoding))
    return block.storable()


def sniff(files: LmdbFiles, encoding: str) -> RowStream:
    def value(key: str) -> bytes | None:
        return files.look(partial(_values, [key]))[0]

    count = (value("num-samples") or b"").strip()
    first = 0 if value("label-000000000") else 1
    if not (count.isdigit() and len(count) < 10):
        raise ManifestError(
            f"{files} lacks num-samples, so it is not in the layout with image-000000001 and label-000000001."
        )
    if value(f"label-{first + int(count):09d}") is not None:
        raise ManifestError(f"{files} holds more samples than the {int(count):,} of its num-samples. Mend that key.")
    numbers = range(first, first + int(count))
    blocks = (_block(files, numbers[start : start + _BLOCK], encoding) for start in range(0, len(numbers), _BLOCK))
    return RowStream("lmdb", "an LMDB database", blocks, "text", unit="entry")
