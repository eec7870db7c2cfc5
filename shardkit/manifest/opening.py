"""Find out what a manifest is (a list, a folder, a database or a dataset), and hand it to its reader."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from itertools import chain, islice
from typing import IO, cast

from shardkit import catalog
from shardkit.errors import ManifestError, UsageError
from shardkit.manifest import database, folders, lines, lists
from shardkit.manifest.roots import count_present
from shardkit.manifest.rows import Listing
from shardkit.manifest.stored import StoredRows
from shardkit.options import FOLDER_DIALECTS, JSON_DIALECTS, Parsing
from shardkit.storage import Location, Options, Root, Store, connect_images, connect_parent
from shardkit.storage.lmdb import LmdbFiles
from shardkit.text import IMAGE_NAME

_JSON_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"')
_MAX_TOP = 100_000


def _is_folder(home: Store, file: str, location: str, options: Options) -> bool:
    member = location.partition("::")[0]  # in an archive
    if member.lower().endswith((".zip", ".tar", "/")):
        return True
    if home.is_local:
        return os.path.isdir(f"{home.url}/{file}")
    if re.search(r"\.[A-Za-z]{2,8}$|\?", member):
        return False
    # In a bucket a folder is a name that no object has.
    return connect_images(location, options).exists(catalog.NAME) or not count_present(home, [file])


class Input:
    """`home` is the folder that holds the manifest, or that is it."""

    def __init__(self, location: Location, parsing: Parsing, options: Options, split: str | None) -> None:
        self.stored: StoredRows | None = None
        self.database: LmdbFiles | None = None
        self.sha256: str | None = None  # of a list's bytes, once it is read
        self._top: list[str] = []
        self.home, self._file = connect_parent(location, options)
        if _is_folder(self.home, self._file, os.fspath(location), options):
            self.home, self._file = connect_images(location, options), ""
            if self.home.exists(catalog.NAME):
                self.stored = StoredRows(self.home, split)
            else:
                self._look_inside(parsing)
        self.name = self.home.locate(self._file) if self._file else str(self.home)
        if self._file.endswith(".mdb"):
            if not self.home.is_local:
                raise ManifestError(f"{self.name}: LMDB can be read only from a disk. Download it first.")
            self.database = LmdbFiles(f"{self.home.url}/{self._file}")

    def _look_inside(self, parsing: Parsing) -> None:
        others = (name for name in self.home.scan() if not name.endswith(".gt.txt") and not IMAGE_NAME.search(name))
        self._top = sorted(islice(others, _MAX_TOP))
        known = [name for name in ("data.mdb", *folders.LISTS) if name in self._top]
        if not self._top and next(self.home.scan(), None) is None:
            raise ManifestError(f"cannot read the manifest {self.home}: no such file, or an empty folder.")
        if known and parsing.dialect not in FOLDER_DIALECTS:
            if len(known) > 1:
                raise ManifestError(f"{self.home} holds both {known[0]} and {known[1]}. Give the one that you mean.")
            self._file = known[0]

    def _hashed(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            yield chunk
        self.sha256 = digest.hexdigest()

    def _read(self, file: IO[bytes], parsing: Parsing) -> Listing:
        if parsing.dialect in FOLDER_DIALECTS:
            raise UsageError(f"--dialect {parsing.dialect} is for a folder, and {self.name} is none")
        is_parquet = cast(BufferedReader, file).peek(5)[:5] == b"PAR1\x15"
        texts = lines.decode(self._hashed(lines.chunks(file, self.name)), self.name, parsing.encoding)
        head = "" if is_parquet else next(texts)
        if not (is_parquet or (parsing.dialect in JSON_DIALECTS if parsing.dialect else _JSON_START.match(head))):
            return lists.read(self.name, lines.blocks(chain([head], texts), self.name), parsing)
        from shardkit.manifest import documents, records

        if is_parquet:
            return records.read_parquet(self.name, file, parsing)
        return documents.read_json(self.name, "".join([head, *islice(texts, 2)]), texts, parsing)

    @contextmanager
    def listing(self, root: Root, parsing: Parsing) -> Iterator[Listing]:
        if self.stored:
            yield self.stored.listing()
        elif self.database:
            yield database.read(self.database, parsing.encoding)
        elif not self._file:
            yield folders.read(self.home, self._top, root, parsing)
        else:
            try:
                with self.home.open(self._file) as file:
                    yield self._read(file, parsing)
            except OSError as error:
                raise ManifestError(
                    f"cannot read the manifest {self.name}: {error.strerror}. Give a list of images, or a folder."
                ) from None
