"""Read the files of a block's rows, check them, and bring them into the form in which they are stored."""

from collections.abc import Iterator

import numpy as np

from shardkit.dataset.hashes import note_sources
from shardkit.dataset.paths import file_names
from shardkit.dataset.shards import RecordReader
from shardkit.errors import FATAL, FatalRow, Fault
from shardkit.images import jpeg
from shardkit.images.checking import fault_of
from shardkit.images.common import OTHER, RAW, SHAPE, SHAPE_COLUMNS
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array, as_slice, interleaved, pick, scramble
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.sources.sniffing import Description

_BLOCK_BYTES = 2_500_000  # enough crops to share NumPy's costs, and fewer than a disk reads ahead
UNCHANGING = 1  # the stamp of a sample in a shard, whose CRC is part of what identifies the run


def row_stamps(of_files: Array) -> Array:
    """Fold the stamps of each row's files into one of four bytes. It is 0 if any file has none."""
    mixed = np.zeros(len(of_files), np.uint64)
    for column in of_files.T:
        mixed = scramble(mixed ^ column.astype(np.uint64), "stamp")
    return np.where(of_files.all(axis=1), mixed.astype(np.uint32) | 1, 0)


def stop_if_fatal(bad: Array) -> None:
    """Raise for the first of some `REJECTED` rows that must not become a reject."""
    if fatal := bad[np.isin(bad["fault"], FATAL)].tolist():
        position, fault = min(fatal)
        raise FatalRow(position, Fault(fault))


def _one_by_one(block: Block, schema: Schema, recipe: Recipe) -> Iterator[Block]:
    """Check and convert each row. That may make the images far larger, so they come in several blocks."""
    while block:
        images, shapes, held = block.files["image"], block.shapes.tolist(), 0
        for at, known in enumerate(shapes):
            try:
                (images[at], shapes[at]), size = recipe.make(images[at], known)
                schema.encode_files(block, at, recipe, size, shapes[at][1:3])
            except Exception as error:
                block.reject(at, fault_of(error))
            held += len(images[at])
            if held > _BLOCK_BYTES:
                break
        block.set_shapes(np.array(shapes, SHAPE))
        is_done = np.arange(len(block)) <= at
        rest = block.where(~is_done)
        yield block.where(is_done)
        block = rest


class FileFetcher:
    """Gets one manifest's files: from its root or, if it is a dataset, from its shards."""

    def __init__(self, description: Description, schema: Schema) -> None:
        self.schema, self.root, self.drop_prefix = schema, description.root, description.drop_prefix
        dataset = description.manifest.dataset
        self.reader = dataset.shards.without_sidecars() if dataset else None
        self.is_checked = dataset and dataset.is_checked  # its images have passed today's check
        self.known_good: list[str] = []  # files by which an outage is told from a missing file

    def checked(self, block: Block, recipe: Recipe) -> Iterator[Block]:
        """Yield all rows, in any order, in blocks of bounded size. Good ones have their files as they are stored."""
        yield block.where(block.faults > 0)
        for fetched in self.read(block.good()):
            yield fetched.where(fetched.faults > 0)
            if not (good := fetched.good()):
                continue
            if not self.reader:
                good.set_shapes(jpeg.ordinary_shapes(good.files["image"]))
            is_ready = recipe.keeps(*(good.numbers[name] for name in SHAPE_COLUMNS))
            if self.schema.file_fields:  # which are checked one by one
                is_ready[:] = False
            others = good.where(~is_ready)
            yield good.where(is_ready)
            note_sources(others)
            yield from _one_by_one(others, self.schema, recipe)

    def read(self, block: Block) -> Iterator[Block]:
        """As `checked`, for good rows, with their files as they are. The read is the existence check."""
        return self._from_shards(block, self.reader) if self.reader else self._from_root(block)

    def names(self, block: Block) -> list[str]:
        """A row's files come one after the other, so that they arrive at about the same time."""
        columns = (self.schema.paths_to_read(block, cell) for cell in self.schema.files.values())
        return interleaved([file_names(paths, self.drop_prefix) for paths in columns])

    def _from_root(self, block: Block) -> Iterator[Block]:
        names = self.names(block)
        files, faults, is_here, held = [b""] * len(names), bytearray(len(names)), bytearray(len(names)), 0
        stamps = np.zeros(len(names), np.int64)
        for first, outcome in self.root.read_neighbours(names, self.known_good):
            if isinstance(outcome, Fault):
                faults[first], is_here[first] = outcome, 1
                continue
            stop = first + len(outcome)
            files[first:stop], stamps[first:stop], is_here[first:stop] = outcome, outcome.stamps, b"\1" * len(outcome)
            held += sum(map(len, outcome))
            if held > _BLOCK_BYTES:
                yield self._take_whole_rows(block, files, stamps, faults, is_here)
                held = 0
        yield self._take_whole_rows(block, files, stamps, faults, is_here)

    def _take_whole_rows(
        self, block: Block, files: list[bytes], stamps: Array, faults: bytearray, is_here: bytearray
    ) -> Block:
        """Return the rows whose files are all here, and let go of those files."""
        width = len(self.schema.files)
        here_by_row, faults_by_row = (np.frombuffer(flags, np.uint8).reshape(-1, width) for flags in (is_here, faults))
        rows = np.flatnonzero(here_by_row.all(axis=1))
        whole = block.take(rows)
        here_by_row[rows] = 0
        for column, name in enumerate(self.schema.files):
            places = rows * width + column
            if neighbours := as_slice(places):
                whole.files[name], files[neighbours] = files[neighbours], [b""] * len(places)
                continue
            whole.files[name] = pick(files, places.tolist())
            for place in places.tolist():
                files[place] = b""
        whole.numbers["fault"] = faults_by_row[rows, 0]
        whole.numbers["stamp"] = row_stamps(stamps.reshape(-1, width)[rows])
        for field, own in zip(self.schema.file_fields, faults_by_row[rows, 1:].T, strict=True):
            whole.reject(own == Fault.OUT_OF_MEMORY, Fault.OUT_OF_MEMORY)
            whole.reject(own > 0, field.missing)
        return whole

    def _from_shards(self, block: Block, shards: RecordReader) -> Iterator[Block]:
        """An image that was checked when it was stored needs no check again: its CRC shows that it is the same."""
        done = 0
        for entries, records in shards.sweep(block.numbers["entry"]):
            piece = block.take(np.arange(done, done + len(entries)))
            stored = shards.files(entries, records)
            piece.files = {name: stored.get(name) or [b""] * len(piece) for name in self.schema.files}
            piece.set_shapes(piece.numbers["entry"])
            if not self.is_checked:  # raw pixels have nothing to check, and say nothing of their shape
                piece.numbers["format"][entries["format"] != RAW] = OTHER
            piece.numbers["stamp"] = np.full(len(entries), UNCHANGING, np.uint32)
            done += len(entries)
            yield piece
