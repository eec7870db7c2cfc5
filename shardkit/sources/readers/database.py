"""The LMDB layout of scene-text benchmarks: `image-000000001`, `label-000000001` and `num-samples`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from shardkit.errors import Fault, ManifestError, MissingExtra, StorageError
from shardkit.schema.block import Block
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.lines import decode_whole
from shardkit.storage.base import Files, Outcomes
from shardkit.storage.stamps import Contents, Status, content_stamp

_BATCH = 1024  # the pages that a batch has touched leave memory with it
_BLOCK = 16384


class LmdbFiles(Files):
    """A database, with its keys as the names of files."""

    is_local = True

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        """Open the database for a moment. It may not be open twice in a process, nor across a fork."""
        lmdb = MissingExtra.load("lmdb", "Reading LMDB", "lmdb")
        try:
            with lmdb.open(self.url, subdir=False, readonly=True, lock=False, create=False) as database:
                # Reading past the end of the file would kill the process.
                if os.path.getsize(self.url) < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
                    raise StorageError(f"{self} is cut short. Copy or download it again.")
                with database.begin() as transaction:
                    yield transaction
        except lmdb.Error as error:
            raise StorageError(f"cannot read {self} as LMDB: {error}") from None

    def _read(self, names: Sequence[str]) -> Outcomes[Contents]:
        for first in range(0, len(names), _BATCH):
            keys = map(str.encode, names[first : first + _BATCH])
            with self.transaction() as transaction:
                for at, data in enumerate(map(transaction.get, keys), first):
                    yield at, Fault.MISSING if data is None else Contents([data], [content_stamp(data)])

    def _status(self, names: Sequence[str]) -> Outcomes[Status]:
        for at, found in self.read_neighbours(names):
            yield at, found if isinstance(found, Fault) else Status(len(found[0]), found.stamps[0])


def _image_keys(numbers: range) -> list[str]:
    """Formatting each one would take as long as reading its label."""
    digits = (
        np.arange(numbers.start, numbers.stop, dtype=np.uint32)[:, None]
        // 10 ** np.arange(9, dtype=np.uint32)[::-1]
        % 10
    )
    keys = np.frombuffer(b"image-000000000 ", np.uint8) + np.pad(digits.astype(np.uint8), [(0, 0), (6, 1)])
    return keys.tobytes().decode().split()


def _block(files: LmdbFiles, numbers: range, encoding: str) -> Block:
    block = Block.of(_image_keys(numbers), [], numbers)
    with files.transaction() as transaction:
        cursor = transaction.cursor()
        # Stepping from key to key is twice as fast as looking each one up.
        found = cursor.set_key(b"label-%09d" % numbers[0])
        labels = list(islice(cursor.iternext(keys=False), len(numbers))) if found else []
        if cursor.key() != b"label-%09d" % numbers[-1] or len(labels) < len(numbers):
            labels = [transaction.get(b"label-%09d" % number) for number in numbers]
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
    with files.transaction() as transaction:
        count = (transaction.get(b"num-samples") or b"").strip()
        first = 0 if transaction.get(b"label-000000000") else 1
        if not (count.isdigit() and len(count) < 10):
            raise ManifestError(
                f"{files} lacks num-samples, so it is not in the layout with image-000000001 and label-000000001."
            )
        if transaction.get(b"label-%09d" % (first + int(count))) is not None:
            raise ManifestError(
                f"{files} holds more samples than the {int(count):,} of its num-samples. Mend that key."
            )
    numbers = range(first, first + int(count))
    blocks = (_block(files, numbers[start : start + _BLOCK], encoding) for start in range(0, len(numbers), _BLOCK))
    return RowStream("lmdb", "an LMDB database", blocks, "text", unit="entry")
