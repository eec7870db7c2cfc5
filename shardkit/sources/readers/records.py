"""Manifests whose rows are records with named keys: JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter, itemgetter
from typing import IO, Any

import msgspec

from shardkit.errors import Fault, ManifestError, MissingExtra
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.columns import NOT_CROPS, ColumnChoice, ColumnHead, choose
from shardkit.sources.readers.lines import BLANK, HEAD_ROWS, Lines, whole_lines

# Numbers stay as they were typed.
AS_TYPED: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda name: None}
JSON = json.JSONDecoder(**AS_TYPED)
INVALID = ValueError, RecursionError, msgspec.DecodeError

Pair = tuple[Any, Any]


def _label(value: Any) -> str | None:
    if isinstance(value, list) and all(re.fullmatch("[0-9]+", str(item)) for item in value):
        return " ".join(map(str, value))
    return str(value) if type(value) in (str, int) else None


def block_of(pairs: Sequence[Pair], numbers: Sequence[int]) -> Block:
    """Make rows of paths and labels that may be anything."""
    block = Block.of(list(map(itemgetter(0), pairs)), list(map(itemgetter(1), pairs)), numbers)
    if set(map(type, chain(block.paths, block.labels))) == {str}:
        return block.storable()
    several = {}
    for at, (path, value) in enumerate(pairs):
        if isinstance(path, list) and set(map(type, path)) == {str}:
            several[at] = path
        elif not isinstance(path, str):
            block.paths[at], block.faults[at] = str(value)[:200], Fault.BAD_ROW
        label = _label(value)
        block.labels[at] = label or ""
        if label is None:
            block.reject(at, Fault.NO_LABEL if value is None else Fault.BAD_LABEL)
    return block.with_several_paths(several).storable()


def parsed(text: str) -> Any:
    with suppress(*INVALID):
        return JSON.decode(text)
    return None


class RecordKeys:
    """The two keys that matter, chosen from the first records."""

    def __init__(self, name: str, sample: list[Any], parsing: Parsing) -> None:
        records = [record for record in sample if isinstance(record, dict)]
        keys = list(dict.fromkeys(chain.from_iterable(records)))[:1000]
        cells = {key: [record.get(key) for record in records] for key in keys}
        columns = [
            ColumnHead(key, [_label(cell[0] if isinstance(cell, list) and cell else cell) or "" for cell in cells[key]])
            for key in keys
        ]
        self.choice: ColumnChoice = choose(name, columns, parsing)
        self.path, self.label = keys[self.choice.path], keys[self.choice.label]
        if 2 * sum(_label(cell) is None and cell is not None for cell in cells[self.label]) > len(records):
            raise ManifestError(
                f"{name}: {excerpt(self.label)} holds no text or number, as in a detection file. {NOT_CROPS} "
                "If another key labels the whole image, give --label-column. From pandas, save with orient='records'."
            )
        types = [("path", str), ("label", str | int)]
        self.kind = msgspec.defstruct("Row", types, rename={"path": self.path, "label": self.label}, gc=False)

    def pair(self, record: Any) -> Pair:
        is_row = isinstance(record, dict) and record.get(self.path)
        return (record[self.path], record.get(self.label)) if is_row else (None, record)

    @staticmethod
    def columns(records: list[Any]) -> tuple[list[str], list[str]]:
        return list(map(attrgetter("path"), records)), list(map(str, map(attrgetter("label"), records)))


def sniff_lines(name: str, texts: Iterator[str], sample: list[Any], parsing: Parsing) -> RowStream:
    keys = RecordKeys(name, sample, parsing)
    decoder = msgspec.json.Decoder(keys.kind)

    def parse(lines: Lines) -> Block:
        with suppress(*INVALID):
            if len(records := decoder.decode_lines(lines.text)) == lines.size:
                return Block.of(*keys.columns(records), range(lines.first, lines.first + lines.size)).storable()
        filled = {at: line for at, line in enumerate(lines.text.split("\n"), lines.first) if line.strip(BLANK)}
        return block_of([keys.pair(parsed(line) or line) for line in filled.values()], list(filled))

    description = f"JSON Lines, with {keys.choice.description}"
    return RowStream("jsonl", description, map(parse, whole_lines(texts, name)), keys.choice.labels)


def sniff_parquet(name: str, file: IO[bytes], parsing: Parsing) -> RowStream:
    arrow = MissingExtra.load("pyarrow", "Reading Parquet", "parquet")
    parquet = MissingExtra.load("pyarrow.parquet", "Reading Parquet", "parquet")

    def batches(size: int, columns: list[str] | None = None) -> Iterator[Any]:
        try:
            yield from parquet.ParquetFile(file).iter_batches(size, columns=columns, use_threads=False)
        except (arrow.ArrowException, OSError) as error:
            raise ManifestError(f"cannot read {name} as Parquet: {error}") from None

    keys = RecordKeys(name, [row for batch in islice(batches(HEAD_ROWS), 1) for row in batch.to_pylist()], parsing)

    def blocks() -> Iterator[Block]:
        first = 1
        for batch in batches(8192, [keys.path, keys.label]):
            pairs = list(zip(batch[keys.path].to_pylist(), batch[keys.label].to_pylist(), strict=True))
            yield block_of(pairs, range(first, first + len(pairs)))
            first += len(pairs)

    description = f"Parquet, with {keys.choice.description}"
    return RowStream("parquet", description, blocks(), keys.choice.labels, unit="entry")
