"""The new labels of `--relabel`, and the stored samples that they are for."""

from collections.abc import Iterator
from itertools import chain

from shardkit.dataset.hashes import query_hashes
from shardkit.dataset.paths import RecordedRoot, Roots, canonical
from shardkit.errors import ManifestError
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block

_Image = tuple[str, int]  # a path, and the hash of what its query hides


class Fixes:
    """New labels by path. Each must name exactly one stored image."""

    def __init__(self, name: str, blocks: Iterator[Block], root: str | None, drop_prefix: str | None) -> None:
        """Without a `root`, a relative path starts from the root that its image was written with."""
        self._name = name
        self._labels: dict[_Image, tuple[str, int]] = {}  # each with its line
        self._spellings: dict[_Image, _Image] = {}  # each fix under its own path, and under its whole address
        self._met: dict[_Image, _Image] = {}  # the stored image that each fix has met
        self.changed = 0
        roots = Roots([RecordedRoot.of(0, root or "/", drop_prefix)])
        for block in blocks:
            for at, fault in block.rejected():
                raise ManifestError(
                    f"{name}, line {block.lines[at]}: {fault.detail}. Every row of --relabel must be usable."
                )
            paths, addresses = canonical(block.paths, None, drop_prefix), roots.absolute(block.lines, block.paths)
            rows = zip(paths, addresses, query_hashes(block).tolist(), block.labels, block.lines.tolist(), strict=True)
            for path, address, query, label, line in rows:
                fix = (address if root else path, query)
                first_label, first_line = self._labels.setdefault(fix, (label, line))
                if label != first_label:
                    raise ManifestError(f"{name}, line {line}: {excerpt(path)} has another label on line {first_line}.")
                self._spellings[fix] = fix
                if path.startswith("/"):
                    self._spellings.setdefault((address, query), fix)

    def apply(self, block: Block, roots: Roots) -> None:
        addresses, queries = roots.absolute(block.lines, block.paths), query_hashes(block).tolist()
        spelled = canonical(block.paths), roots.relative(block.lines, block.paths), addresses
        for at, path in chain.from_iterable(map(enumerate, spelled)):
            # A path as `shardkit ls` shows it has no hidden query.
            if not (fix := self._spellings.get((path, queries[at])) or self._spellings.get((path, 0))):
                continue
            (label, line), image = self._labels[fix], (addresses[at], queries[at])
            if self._met.setdefault(fix, image) != image:
                raise ManifestError(
                    f"{self._name}, line {line}: {excerpt(path)} could be {self._met[fix][0]} or {addresses[at]}. "
                    "Give its whole path, or its URL with the whole query."
                )
            if block.labels[at] != label:
                block.labels[at], self.changed = label, self.changed + 1

    def conclude(self) -> None:
        if unused := [fix for fix in self._labels if fix not in self._met]:
            raise ManifestError(
                f"{self._name}, line {self._labels[unused[0]][1]}: the dataset has no image {excerpt(unused[0][0])} "
                f"({counted(len(unused), 'such row')}). Spell each path as `shardkit ls` does."
            )
