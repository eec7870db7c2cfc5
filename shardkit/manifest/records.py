"""Manifests whose rows are records with named fields: JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter, itemgetter
from typing import IO, Any

import msgspec

from shardkit.errors import Fault, ManifestError, MissingExtra
from shardkit.manifest import lines
from shardkit.manifest.columns import NOT_CROPS, Choice, Column, choose
from shardkit.manifest.rows import Listing, Rows
from shardkit.options import Parsing
from shardkit.text import excerpt

SAMPLE = 200
# Numbers stay as they were typed.
AS_TYPED: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda name: None}
JSON = json.JSONDecoder(**AS_TYPED)
INVALID = ValueError, RecursionError, msgspec.DecodeError

Pair = tuple[Any, Any]


def _label(value: Any) -> str | None:
    if isinstance(value, list) and all(re.fullmatch("[0-9]+", str(item)) for item in value):
        return " ".join(map(str, value))
    return str(value) if type(value) in (str, int) else None


def rows_of(pairs: Sequence[Pair], numbers: Sequence[int]) -> Rows:
    """Make rows of paths and labels that may be anything."""
    rows = Rows(list(map(itemgetter(0), pairs)), list(map(itemgetter(1), pairs)), numbers)
    if set(map(type, chain(rows.paths, rows.labels))) == {str}:
        return rows.storable()
    several = {}
    for at, (path, value) in enumerate(pairs):
        if isinstance(path, list) and set(map(type, path)) == {str}:
            several[at] = path
        elif not isinstance(path, str):
            rows.paths[at], rows.faults[at] = str(value)[:200], Fault.BAD_ROW
        rows.labels[at] = (label := _label(value)) or ""
        if label is None:
            rows.reject(at, Fault.NO_LABEL if value is None else Fault.BAD_LABEL)
    return rows.spread(several).storable()


def parsed(text: str) -> Any:
    with suppress(*INVALID):
        return JSON.decode(text)
    return None


class Fields:
    """The two keys that matter, chosen from the first records."""

    def __init__(self, name: str, sample: list[Any], parsing: Parsing) -> None:
        records = [record for record in sample if isinstance(record, dict)]
        keys = list(dict.fromkeys(chain.from_iterable(records)))[:1000]
        cells = {key: [record.get(key) for record in records] for key in keys}
        columns = [
            Column(key, [_label(cell[0] if isinstance(cell, list) and cell else cell) or "" for cell in cells[key]])
            for key in keys
        ]
        self.choice: Choice = choose(name, columns, parsing)
        self.path, self.label = keys[self.choice.path], keys[self.choice.label]
        if 2 * sum(_label(cell) is None and cell is not None for cell in cells[self.label]) > len(records):
            raise ManifestError(
                f"{name}: {excerpt(self.label)} holds no text or number, as in a detection file. {NOT_CROPS} "
                "If another key labels the whole image, give --label-column. From pandas, save with orient='records'."
            )
        fields = [("path", str), ("label", str | int)]
        self.kind = msgspec.defstruct("Row", fields, rename={"path": self.path, "label": self.label}, gc=False)

    def pair(self, record: Any) -> Pair:
        is_row = isinstance(record, dict) and record.get(self.path)
        return (record[self.path], record.get(self.label)) if is_row else (None, record)

    @staticmethod
    def columns(records: list[Any]) -> tuple[list[str], list[str]]:
        return list(map(attrgetter("path"), records)), list(map(str, map(attrgetter("label"), records)))


def read_lines(name: str, texts: Iterator[str], sample: list[Any], parsing: Parsing) -> Listing:
    fields = Fields(name, sample, parsing)
    decoder = msgspec.json.Decoder(fields.kind)

    def parse(block: lines.Block) -> Rows:
        with suppress(*INVALID):
            if len(records := decoder.decode_lines(block.text)) == block.size:
                return Rows(*fields.columns(records), range(block.line, block.line + block.size)).storable()
        filled = {at: line for at, line in enumerate(block.text.split("\n"), block.line) if line.strip(lines.BLANK)}
        return rows_of([fields.pair(parsed(line) or line) for line in filled.values()], list(filled))

    description = f"JSON Lines, with {fields.choice.description}"
    return Listing("jsonl", description, map(parse, lines.blocks(texts, name)), fields.choice.labels)


def read_parquet(name: str, file: IO[bytes], parsing: Parsing) -> Listing:
    arrow = MissingExtra.load("pyarrow", "Reading Parquet", "parquet")
    parquet = MissingExtra.load("pyarrow.parquet", "Reading Parquet", "parquet")

    def batches(size: int, columns: list[str] | None = None) -> Iterator[Any]:
        try:
            yield from parquet.ParquetFile(file).iter_batches(size, columns=columns, use_threads=False)
        except (arrow.ArrowException, OSError) as error:
            raise ManifestError(f"cannot read {name} as Parquet: {error}") from None

    fields = Fields(name, [row for batch in islice(batches(SAMPLE), 1) for row in batch.to_pylist()], parsing)

    def blocks() -> Iterator[Rows]:
        first = 1
        for batch in batches(8192, [fields.path, fields.label]):
            pairs = list(zip(batch[fields.path].to_pylist(), batch[fields.label].to_pylist(), strict=True))
            yield rows_of(pairs, range(first, first := first + len(pairs)))

    description = f"Parquet, with {fields.choice.description}"
    return Listing("parquet", description, blocks(), fields.choice.labels, unit="entry")
