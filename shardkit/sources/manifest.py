"""Find out what a manifest is (a list, a folder, a database or a dataset), and hand it to its reader."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import IO

from shardkit.dataset.index import INDEX_FILE
from shardkit.errors import ManifestError, OutputError, UsageError
from shardkit.names import IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.schema.column_names import heading_of
from shardkit.sources.options import FOLDER_DIALECTS, JSON_DIALECTS, Parsing
from shardkit.sources.readers import RowStream, database, folders, lists
from shardkit.sources.readers.database import LmdbFiles
from shardkit.sources.readers.lines import TextFile
from shardkit.sources.readers.stored import StoredRows
from shardkit.sources.roots import count_present
from shardkit.sources.splits import SplitChoice
from shardkit.storage import Location, Root, StorageOptions, Store, connect_images, connect_parent

_JSON_START = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"')
_PARQUET_START = b"PAR1\x15"
_MAX_TOP = 100_000


def _is_folder(home: Store, file: str, location: str, options: StorageOptions) -> bool:
    member = location.partition("::")[0]  # in an archive
    if member.lower().endswith((".zip", ".tar", "/")):
        return True
    if home.is_local:
        return os.path.isdir(f"{home.url}/{file}")
    if re.search(r"\.[A-Za-z]{2,8}$|\?", member):
        return False
    # In a bucket a folder is a name that no object has.
    return connect_images(location, options).exists(INDEX_FILE) or not count_present(home, [file])


class Manifest:
    """A source of rows that has been found, and not yet looked into. `home` is the folder that holds it, or is it."""

    def __init__(
        self, location: Location, parsing: Parsing, options: StorageOptions, splits: SplitChoice | None = None
    ) -> None:
        self.parsing, self.storage_options, self.splits = parsing, options, splits or SplitChoice()
        self.named_split: str | None = None  # that its name stands for, among the names of others
        self.is_part = False  # it is one of the splits in a folder that was given
        self.dataset: StoredRows | None = None
        self.database: LmdbFiles | None = None
        self.top: list[str] = []  # the names in a folder, other than those of images
        self.has_loose_images = False
        self.home, self._file = connect_parent(location, options)
        self.given_folder: Store | None = None  # the folder that the user gave, if it was one
        if _is_folder(self.home, self._file, os.fspath(location), options):
            self.home, self._file = connect_images(location, options), ""
            self.given_folder = self.home
            if self.home.exists(INDEX_FILE):
                self.dataset = StoredRows(self.home, self.splits)
            else:
                self._look_inside()
        self.name = self.home.locate(self._file) if self._file else str(self.home)
        if self._file.endswith(".mdb"):
            if not self.home.is_local:
                raise ManifestError(f"{self.name}: LMDB can be read only from a disk. Download it first.")
            self.database = LmdbFiles(f"{self.home.url}/{self._file}")
        given = None if parsing.root is None else connect_images(parsing.root, options)
        self.root = Root(self.database or given or self.home, options)  # sniffing may find a better one

    @property
    def is_walked(self) -> bool:
        """Whether its rows are the files of a folder, which no list names."""
        return not self._file and not self.dataset

    @property
    def given_name(self) -> str:
        """The list's or the folder's address, in which an archive stands as the folder that it is."""
        name = str(self.given_folder or self.name)
        member, _, archive = name.partition("::")
        return f"{archive}/{member.partition('://')[2]}".rstrip("/") if archive else name.partition("?")[0]

    def refuse_lack(self, column: str, reading: str = "") -> None:
        """Refuse a manifest that lacks a column which the run keeps, unless that is allowed."""
        if not self.parsing.kept.may_lack:
            raise ManifestError(
                f"{self.name} has no column {excerpt(heading_of(column))}, which the dataset is to have. {reading}"
                "Check its spelling or, to leave its values missing in these rows, give --allow-missing-columns."
            )

    def _other_names(self) -> Iterator[str]:
        for name in self.home.scan():
            if IMAGE_NAME.search(name):
                self.has_loose_images = True
            elif not name.endswith(".gt.txt"):
                yield name

    def _look_inside(self) -> None:
        self.top = sorted(islice(self._other_names(), _MAX_TOP))
        known = [name for name in ("data.mdb", *folders.LISTS) if name in self.top]
        if not self.top and next(self.home.scan(), None) is None:
            raise ManifestError(f"cannot read the manifest {self.home}: no such file, or an empty folder.")
        if known and self.parsing.dialect not in FOLDER_DIALECTS:
            if len(known) > 1:
                raise ManifestError(f"{self.home} holds both {known[0]} and {known[1]}. Give the one that you mean.")
            self._file = known[0]

    def _open_file(self, files: ExitStack) -> IO[bytes]:
        try:
            file = files.enter_context(self.home.open(self._file))
        except OSError as error:
            raise ManifestError(
                f"cannot read the manifest {self.name}: {error.strerror}. Give a list of images, or a folder."
            ) from None
        if file.seekable():
            return file
        try:  # a pipe, which sniffing would use up
            copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(file, copy)
            copy.seek(0)
        except OSError as error:
            raise OutputError.of(tempfile.gettempdir(), error) from None
        return copy

    def open(self, files: ExitStack) -> tuple[RowStream, TextFile | None]:
        """Let the right reader settle the dialect. Return the rows and, of a list, its text. `files` closes it."""
        stream, text = self._read(files)
        if self.named_split and self._file and not self.database:  # the images of val.txt may be in val/
            stream = stream._replace(folder=stream.folder or self.named_split)
        return stream, text

    def _read(self, files: ExitStack) -> tuple[RowStream, TextFile | None]:
        parsing = self.parsing
        if self.dataset:
            return self.dataset.stream(parsing.kept), None
        if self.database:
            return database.sniff(self.database, parsing.encoding), None
        if not self._file:
            return folders.sniff(self.home, self.top, self.root, parsing), None
        file = self._open_file(files)
        if parsing.dialect in FOLDER_DIALECTS:
            raise UsageError(f"--dialect {parsing.dialect} is for a folder, and {self.name} is none")
        if file.read(len(_PARQUET_START)) == _PARQUET_START:
            from shardkit.sources.readers import records

            return records.sniff_parquet(self.name, file, parsing), None
        text = TextFile(file, self.name, parsing.encoding)
        is_json = parsing.dialect in JSON_DIALECTS if parsing.dialect else _JSON_START.match(next(text.pieces()))
        if is_json:
            from shardkit.sources.readers import records

            return records.sniff_json(text, parsing), text
        return lists.sniff(text, parsing), text
