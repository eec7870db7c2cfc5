"""The new labels and values of `--relabel`, and the stored samples that they are for."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from shardkit.dataset.hashes import query_hashes
from shardkit.dataset.paths import RecordedRoot, Roots, canonical
from shardkit.errors import ManifestError
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.schema.field import Field, explained

_Image = tuple[str, int]  # a path, and the hash of what its query hides


class FixReader(Protocol):
    """What `Fixes` needs of the list's reader."""

    name: str
    has_values: bool  # as JSON has, and a table has not

    def __iter__(self) -> Iterator[Block]: ...


class Fixes:
    """New cells for some fields, by path. Each path must name exactly one stored image."""

    def __init__(
        self, reader: FixReader, fields: list[Field], root: str | None, drop_prefix: str | None, group: str | None
    ) -> None:
        """Without a `root`, a relative path starts from the root that its image was written with.

        `group` is the field that the dataset is held out by.
        """
        self._name, self._fields, self._group = reader.name, fields, group
        self.columns, self.are_values = [field.key for field in fields if field.column], reader.has_values
        self._cells: dict[_Image, tuple[tuple[str, ...], int]] = {}  # each with its line
        self._spellings: dict[_Image, _Image] = {}  # each fix under its own path, and under its whole address
        self._met: dict[_Image, _Image] = {}  # the stored image that each fix has met
        self._changed: Counter[Field] = Counter()
        roots = Roots([RecordedRoot.of(0, root or "/", drop_prefix)])
        name = reader.name
        for block in reader:
            for at, fault in block.rejected():
                detail = explained(fields, block, at, fault)
                raise ManifestError(f"{name}, line {block.lines[at]}: {detail}. Every row of --relabel must be usable.")
            paths, addresses = canonical(block.paths, None, drop_prefix), roots.absolute(block.lines, block.paths)
            values = zip(*(block.cells[field.name] for field in fields), strict=True)
            rows = zip(paths, addresses, query_hashes(block).tolist(), values, block.lines.tolist(), strict=True)
            for path, address, query, cells, line in rows:
                fix = (address if root else path, query)
                first_cells, first_line = self._cells.setdefault(fix, (cells, line))
                if cells != first_cells:
                    what = "value" if self.columns else "label"
                    raise ManifestError(
                        f"{name}, line {line}: {excerpt(path)} has another {what} on line {first_line}."
                    )
                self._spellings[fix] = fix
                if path.startswith("/"):
                    self._spellings.setdefault((address, query), fix)

    def apply(self, block: Block, roots: Roots) -> None:
        for field in self._fields:
            block.cells.setdefault(field.name, [""] * len(block))
        addresses, queries = roots.absolute(block.lines, block.paths), query_hashes(block).tolist()
        spelled = canonical(block.paths), roots.relative(block.lines, block.paths), addresses
        for at, path in chain.from_iterable(map(enumerate, spelled)):
            # A path as `shardkit ls` shows it has no hidden query.
            if not (fix := self._spellings.get((path, queries[at])) or self._spellings.get((path, 0))):
                continue
            (cells, line), image = self._cells[fix], (addresses[at], queries[at])
            if self._met.setdefault(fix, image) != image:
                raise ManifestError(
                    f"{self._name}, line {line}: {excerpt(path)} could be {self._met[fix][0]} or {addresses[at]}. "
                    "Give its whole path, or its URL with the whole query."
                )
            for field, cell in zip(self._fields, cells, strict=True):
                if block.cells[field.name][at] != cell:
                    self._change(field, block, at, cell, line)

    def _change(self, field: Field, block: Block, at: int, cell: str, line: int) -> None:
        own = block.cells[field.name]
        if field.key == self._group and len(set(field.identities(field.stored([own[at], cell])))) > 1:
            raise ManifestError(
                f"{self._name}, line {line}: the dataset is held out by {field.title}, so another value there could be "
                "on both sides. Write to another folder with --ignore-splits, --holdout and --holdout-by."
            )
        own[at] = cell
        self._changed[field] += 1

    def remarks(self) -> list[str]:
        return [
            f"{counted(self._changed[field], 'value')} set in {field.title}"
            if field.column
            else f"{counted(self._changed[field], 'label')} changed"
            for field in self._fields
        ]

    def conclude(self) -> None:
        if unused := [fix for fix in self._cells if fix not in self._met]:
            raise ManifestError(
                f"{self._name}, line {self._cells[unused[0]][1]}: the dataset has no image {excerpt(unused[0][0])} "
                f"({counted(len(unused), 'such row')}). Spell each path as `shardkit ls` does."
            )
