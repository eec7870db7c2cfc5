"""Read a manifest, be it a file, a folder or a dataset, as a stream of rows."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from shardkit.arrays import pick
from shardkit.errors import ManifestError, UsageError
from shardkit.manifest import folders, roots
from shardkit.manifest.labels import Census, Codes
from shardkit.manifest.opening import Input
from shardkit.manifest.places import Origin, file_names
from shardkit.manifest.rows import Listing, Rows
from shardkit.manifest.stored import Fixes
from shardkit.options import Parsing, ParsingKeywords
from shardkit.storage import Location, Options, Root, connect_images
from shardkit.text import counted, excerpt, redact

__all__ = ["Codes", "Manifest", "Rows", "described"]


class Manifest:
    """One source of rows. Its root, dialect, census and remarks are final once `rows` has run out."""

    def __init__(self, location: Location, parsing: Parsing, options: Options, split: str | None = None) -> None:
        self._parsing, self._options = parsing, options
        self.input = own = Input(location, parsing, options, split)
        self.name, self.stored = own.name, own.stored
        given = None if parsing.root is None else connect_images(parsing.root, options)
        self.root = Root(own.database or given or own.home, options)
        self.drop_prefix = parsing.drop_prefix
        self.dialect = ""
        self.remarks: list[str] = []

    @property
    def origins(self) -> list[Origin]:
        """The roots of the rows, which count from 0."""
        return self.stored.origins if self.stored else [Origin(0, str(self.root), self.drop_prefix)]

    def advice(self, missing: Sequence[str]) -> str:
        return roots.advice(self.root.store, self.input.home, missing)

    def relabel(self, location: Location, codes: Codes, sources: int) -> None:
        """Take new labels from another manifest. The options for parsing are that one's."""
        if sources > 1 or not self.stored or self.stored.labels == "mask":
            raise UsageError("--relabel mends the text or class labels of one shardkit dataset, given as the source")
        parsing = self._parsing
        self._parsing = Parsing(labels=parsing.labels if parsing.labels == "class-names" else None)
        labels = parsing.labels or (None if parsing.lexicon else self.stored.labels)
        fixes = Manifest(location, replace(parsing, labels=labels), self._options)
        self.stored.fixes = Fixes(fixes.name, fixes.rows(codes))

    def _present(self, paths: Sequence[str]) -> int:
        return sum(type(size) is int for _, size in self.root.stat(file_names(paths, self.drop_prefix)))

    def _resolve(self, listing: Listing, rows: Rows) -> None:
        """Settle what paths start from, where the dialect or a leading slash leaves two ways."""
        names = file_names(roots.spread([path for at, path in enumerate(rows.paths) if at not in rows.faults]))
        inner = self.input.home.sub(listing.folder) if listing.folder and self._parsing.root is None else None
        if inner and not self._present(names) and roots.count_present(inner, names):
            self.root = Root(inner, self._options)
            self.remarks.append(f"the images are in {inner}")
        are_absolute = names and all(name[:1] == "/" for name in names)
        if (
            are_absolute
            and str(self.root) != "/"
            and not self.drop_prefix
            and self._present([name[1:] for name in names])
        ):
            if self._present(names) and self.root.store.is_local:
                raise ManifestError(
                    f"{self.name}: {excerpt(names[0])} exists both as it is and under {self.root}. "
                    "Give --root / for the first, or --drop-prefix / for the second."
                )
            self.drop_prefix = "/"
            self.remarks.append(f"a leading slash is taken to mean {self.root}")

    def _are_masks(self, rows: Rows) -> bool:
        """Labels that name images are masks, unless the images are there and they are not."""
        good = [at for at in range(len(rows)) if at not in rows.faults]
        images, masks = (roots.spread(pick(column, good)) for column in (rows.paths, rows.labels))
        return bool(self._present(list(map(str.strip, masks))) or not self._present(images))

    def _with_label_files(self, blocks: Iterator[Rows]) -> Iterator[Rows]:
        labelled = folders.with_label_files(blocks, self.root, replace(self._parsing, drop_prefix=self.drop_prefix))
        if len((first := next(labelled)).faults) == len(first):
            hint = "" if self._present(roots.spread(first.paths)) else self.advice(first.paths)
            raise ManifestError(
                f"{self.name}, line {first.lines[0]}: {excerpt(first.paths[0])} has no label, on its line or in a "
                f".gt.txt file beside it. {hint}To store images without labels, give --labels none."
            )
        return chain([first], labelled)

    def _describe(self, listing: Listing, rows: Rows) -> None:
        self.remarks.insert(0, f"read as {listing.description}")
        self.remarks += [
            f"{listing.unit} {rows.lines[at]}: {excerpt(redact(rows.paths[at]))} -> {excerpt(rows.labels[at])}"
            for at in range(min(3, len(rows)))
            if at not in rows.faults
        ]

    def rows(self, codes: Codes) -> Iterator[Rows]:
        with self.input.listing(self.root, self._parsing) as listing:
            blocks: Iterator[Rows] = filter(None, listing.blocks)
            if (first := next(blocks, None)) is None:
                raise ManifestError(f"{self.name} has no rows. It needs one for each image.")
            if not self.stored:
                self._resolve(listing, first)
            blocks = chain([first], blocks)
            if listing.dialect == "paths" and self._parsing.labels != "none":
                blocks, listing.labels = self._with_label_files(blocks), "text"
            self.census = census = Census(self.name, listing, self._parsing, codes, self._options)
            census.settle(first, self._are_masks)
            repeats = 0
            for rows in blocks:
                census.take(rows)
                for at, fault in rows.faults.items() if self.stored else ():
                    raise ManifestError(f"{self.name}: {excerpt(rows.paths[at])} would be lost: {fault.detail}.")
                if rows is first:
                    self._describe(listing, rows)
                repeats += 0 if isinstance(rows.lines, range) else len(rows) - len(set(rows.lines))
                yield rows
        self.dialect = listing.dialect
        self.remarks += listing.remarks
        self.remarks += census.conclude(lambda: bool(roots.count_present(self.input.home, ["lexicon.txt"])))
        if repeats:
            self.remarks.append(f"a label with several paths is a row for each: {counted(repeats, 'row')} more")


def described(locations: Location | Sequence[Location], keywords: ParsingKeywords) -> list[tuple[Location, Parsing]]:
    """Give each manifest its own settings, validated."""
    listed = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
    if not listed:
        raise UsageError("give at least one manifest")
    return list(zip(listed, Parsing.each(len(listed), keywords), strict=True))
