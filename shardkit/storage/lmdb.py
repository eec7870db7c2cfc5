"""An LMDB database, with its keys as the names of files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardkit.errors import Fault, MissingExtra, StorageError
from shardkit.storage.base import Files, Outcomes

_BATCH = 1024  # the pages that a batch has touched leave memory with it


class LmdbFiles(Files):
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

    def _read(self, names: Sequence[str]) -> Outcomes[bytes]:
        at = 0
        while at < len(names):
            with self.transaction() as transaction:
                for data in map(transaction.get, map(str.encode, names[at : at + _BATCH])):
                    yield at, Fault.MISSING if data is None else data
                    at += 1

    def _stat(self, names: Sequence[str]) -> Outcomes[int]:
        return ((at, data if isinstance(data, Fault) else len(data)) for at, data in self.read(names))
