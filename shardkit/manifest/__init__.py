"""Read a manifest as a stream of rows."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile

from shardkit.errors import ManifestError, UsageError
from shardkit.manifest import dialects, lines
from shardkit.manifest.labels import Census
from shardkit.manifest.rows import Rows
from shardkit.storage import Location, Options, Root, connect_parent, connect_root
from shardkit.text import excerpt, redact

__all__ = ["Manifest", "Rows", "manifests_at"]


class Manifest:
    """One list of images. `digest`, `dialect`, `census` and `remarks` are complete once `rows` has run out."""

    def __init__(
        self, location: Location, *, root: Location | None, encoding: str, labels: str | None, options: Options
    ) -> None:
        self._folder, self._file = connect_parent(location, options)
        self._encoding = encoding
        self.name = self._folder.locate(self._file)
        self.root = Root(self._folder, options) if root is None else connect_root(root, options)
        self.digest = hashlib.sha256()
        self.census = Census(self.name, labels)
        self.dialect = ""
        self.remarks: list[str] = []

    def _chunks(self) -> Iterator[bytes]:
        try:
            with self._folder.open(self._file) as file:
                while chunk := file.read(1 << 18):
                    self.digest.update(chunk)
                    yield chunk
        except OSError as error:
            raise ManifestError(
                f"cannot read the manifest {self.name}: {error.strerror}. Give a text file that lists images."
            ) from None

    def rows(self) -> Iterator[Rows]:
        texts = lines.decode(self._chunks(), self.name, self._encoding)
        blocks = dropwhile(dialects.is_blank, lines.blocks(texts, self.name))
        if (first := next(blocks, None)) is None:
            raise ManifestError(f"{self.name} is empty. It needs a line per image: the path, a tab, the label.")
        dialect, skipped = dialects.detect(first, self.name)
        self.dialect = dialect.name
        head = dialect.parse(first)
        faults = {at - skipped: fault for at, fault in head.faults.items() if at >= skipped}
        data = Rows(head.paths[skipped:], head.labels[skipped:], head.lines[skipped:], faults)
        self.remarks.append(f"read as {dialect.description}")
        if skipped:
            self.remarks.append(f"the lines before line {data.lines[0]} are taken as a title or header")
        self.remarks += [
            f"line {data.lines[at]}: {excerpt(redact(data.paths[at]))} -> {excerpt(data.labels[at])}"
            for at in range(min(3, len(data)))
            if at not in faults
        ]
        for rows in chain([data], map(dialect.parse, blocks)):
            self.census.take(rows)
            yield rows
        self.remarks += self.census.conclude()


def manifests_at(
    locations: Location | Sequence[Location],
    *,
    root: Location | None,
    encoding: str,
    labels: str | None,
    options: Options,
) -> list[Manifest]:
    listed = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
    if not listed:
        raise UsageError("give at least one manifest")
    return [Manifest(location, root=root, encoding=encoding, labels=labels, options=options) for location in listed]
