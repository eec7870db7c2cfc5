"""Manifests of records with named keys: JSON Lines, JSON and Parquet. Each is streamed, and takes little memory."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter, itemgetter
from typing import IO, Any

import msgspec

from shardkit.errors import Fault, ManifestError, MissingExtra
from shardkit.names import IMAGE_EXTENSION, IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import COLUMN_OPTIONS, RowStream, headings
from shardkit.sources.readers.boxes import NOT_CROPS
from shardkit.sources.readers.columns import ColumnChoice, ColumnHead, choose
from shardkit.sources.readers.lines import BLANK, HEAD_ROWS, MAX_LINE, Lines, TextFile, whole_lines
from shardkit.sources.readers.split_columns import SplitColumn

# Numbers stay as they were typed.
AS_TYPED: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda name: None}
JSON = json.JSONDecoder(**AS_TYPED)
INVALID = ValueError, RecursionError, msgspec.DecodeError

Row = tuple[Any, ...]  # a path and a label, which may be anything, and the split if a key names it
_CUTS_TRIED, _SAMPLED_WIDTH = 8, 2000
_NO_KEY = "(no label)"
_DATA_LIST = re.compile(r'"data_list"\s*:\s*\[')
_DETECTION = re.compile(
    r'"(?:imgToAnns|anns|annotations|categories|polygons?|b?box(?:es)?|points)"\s*:|"text(?:det|spotting)"'
)
_PAIRS = json.JSONDecoder(**AS_TYPED, object_pairs_hook=tuple)  # keeps repeated keys


def _label(value: Any) -> str | None:
    if isinstance(value, list) and all(re.fullmatch("[0-9]+", str(item)) for item in value):
        return " ".join(map(str, value))
    is_plain = type(value) in (str, int) or (type(value) is float and math.isfinite(value))
    return str(value) if is_plain else None


def _text(value: Any) -> str:
    """Spell a value as the cell of a table would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, dict | list) for one in value))


def _sampled(value: Any) -> str:
    """Spell a value for the choice of columns, where a list of paths counts as its first."""
    is_path_list = isinstance(value, list) and value and IMAGE_NAME.search(str(value[0]))
    return _text(value[0] if is_path_list else value)[:_SAMPLED_WIDTH]


def _refuse_other_records(name: str, record: dict[str, Any]) -> None:
    if isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list):
        raise ManifestError(f"{name} is Label Studio's full export. Export the project as JSON-MIN or CSV instead.")
    for key, value in record.items():
        is_embedded = isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)
        if is_embedded and headings.PATH.fullmatch(key.removesuffix("bytes")):
            raise ManifestError(
                f"{name} holds the images themselves, in {excerpt(key)}. shardkit reads images by their paths, "
                "so save them as files, and list those."
            )


def _block_of(rows: Sequence[Row], numbers: Sequence[int], split: SplitColumn | None = None) -> Block:
    block = Block.of(list(map(itemgetter(0), rows)), list(map(itemgetter(1), rows)), numbers)
    if split:
        split.fill(block, [_text(row[2]) if row[0] else "" for row in rows])
    if set(map(type, chain(block.paths, block.labels))) == {str}:
        return block.storable()
    several = {}
    for at, (path, value, *_) in enumerate(rows):
        if isinstance(path, list) and set(map(type, path)) == {str}:
            several[at] = path
        elif not isinstance(path, str):
            block.paths[at], block.faults[at] = str(value)[:200], Fault.BAD_ROW
            value = ""  # it is the whole record or line
        label = _label(value)
        block.labels[at] = label or ""
        if label is None:
            block.reject(at, Fault.NO_LABEL if value is None else Fault.BAD_LABEL)
    return block.with_several_paths(several).storable()


def _parsed(text: str) -> Any:
    with suppress(*INVALID):
        return JSON.decode(text)
    return None


class RecordKeys:
    """The keys that matter, chosen from the first records."""

    label_type: Any = str | int

    def __init__(self, name: str, sample: list[Any], parsing: Parsing) -> None:
        records = [record for record in sample if isinstance(record, dict)]
        if not records:
            raise ManifestError(f"{name} has no rows that can be read. It needs a record for each image.")
        if not parsing.names_columns:
            _refuse_other_records(name, records[0])
        keys = list(dict.fromkeys(chain.from_iterable(records)))[:1000]
        columns = [ColumnHead(key.strip(), [_sampled(record.get(key)) for record in records]) for key in keys]
        self.choice: ColumnChoice = choose(name, columns, parsing)
        self.keys = {"path": keys[self.choice.path], "label": _NO_KEY}
        types: list[Any] = [("path", str), ("label", str, "")]
        if self.choice.label is not None and parsing.labels != "none":
            self.keys["label"], types[1] = keys[self.choice.label], ("label", self.label_type)
        self._refuse_nested(name, records)
        if self.choice.split:
            self.keys["split"] = keys[self.choice.split.position]
            types.append(("split", str | int | bool | None, None))
        self.kind = msgspec.defstruct("Row", types, rename=self.keys, gc=False)

    def _refuse_nested(self, name: str, records: list[dict[str, Any]]) -> None:
        for what, key in self.keys.items():
            values = [record[key] for record in records if record.get(key) is not None]
            nested = (
                list(filter(_is_nested, values)) if what != "label" else [one for one in values if _label(one) is None]
            )
            if 2 * len(nested) > len(records):
                raise ManifestError(
                    f"{name}: {excerpt(key)} would be the {what}, but it holds {excerpt(_text(nested[0]), 60)}, which "
                    "is no single text or number. Save one record for each image; from pandas, with orient='records'."
                )

    def stream(self, dialect: str, kind: str, blocks: Iterator[Block], unit: str = "entry") -> RowStream:
        description, heading = f"{kind}, with {self.choice.description}", self.choice.label_heading
        return RowStream(dialect, description, blocks, unit=unit, column_options=COLUMN_OPTIONS, label_heading=heading)

    def _row(self, record: Any) -> Row:
        is_row = isinstance(record, dict) and record.get(self.keys["path"])
        return tuple(map(record.get, self.keys.values())) if is_row else (None, record)

    def _labels(self, records: list[Any]) -> list[str]:
        return list(map(str, map(attrgetter("label"), records)))

    def regular_block(self, records: list[Any], first: int) -> Block:
        """Make rows of records that were decoded straight to `kind`."""
        paths = list(map(attrgetter("path"), records))
        block = Block.of(paths, self._labels(records), range(first, first + len(records)))
        if self.choice.split:
            self.choice.split.fill(block, list(map(_text, map(attrgetter("split"), records))))
        return block.storable()

    def block(self, records: Iterable[Any], numbers: Sequence[int]) -> Block:
        """Make rows of records that may be anything."""
        return _block_of(list(map(self._row, records)), numbers, self.choice.split)


def _json_lines(name: str, texts: Iterator[str], sample: list[Any], parsing: Parsing) -> RowStream:
    keys = RecordKeys(name, sample, parsing)
    decoder = msgspec.json.Decoder(keys.kind)

    def parse(lines: Lines) -> Block:
        with suppress(*INVALID):
            if len(records := decoder.decode_lines(lines.text)) == lines.size:
                return keys.regular_block(records, lines.first)
        filled = {at: line for at, line in enumerate(lines.text.split("\n"), lines.first) if line.strip(BLANK)}
        return keys.block((_parsed(line) or line for line in filled.values()), list(filled))

    return keys.stream("jsonl", "JSON Lines", map(parse, whole_lines(texts, name)), unit="line")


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
        for batch in batches(8192, [key for key in keys.keys.values() if key != _NO_KEY]):
            columns = ([""] * len(batch) if key == _NO_KEY else batch[key].to_pylist() for key in keys.keys.values())
            rows = list(zip(*columns, strict=True))
            yield _block_of(rows, range(first, first + len(rows)), keys.choice.split)
            first += len(rows)

    return keys.stream("parquet", "Parquet", blocks())


class _Instance(msgspec.Struct, gc=False):
    text: str


class _MmocrKeys(RecordKeys):
    """An entry's label is the text of its only instance."""

    label_type = tuple[_Instance]

    def __init__(self, name: str, sample: list[Any], parsing: Parsing) -> None:
        entries = [entry | {"img_path": "", "instances": ""} for entry in sample or [{}]]
        super().__init__(
            name, entries, replace(parsing, path_column="img_path", label_column="instances", labels="text")
        )

    def _row(self, record: Any) -> Row:
        path, instances, *split = super()._row(record)
        match instances:
            case _ if path is None:
                return path, instances
            case [{"text": label}]:
                return path, label, *split
            case [_, _, *_]:
                return path, {}, *split
        return path, None, *split

    def _labels(self, records: list[Any]) -> list[str]:
        return [record.label[0].text for record in records]


def _entries(
    name: str, head: str, start: int, texts: Iterator[str], parse: Callable[[str, int], Block]
) -> Iterator[Block]:
    """Stream the array or object that opens at `head[start]`, many entries at a time.

    The text is cut at a comma and closed. If that parses, the comma was one between entries.
    """
    opening, line, number = head[start], 1 + head.count("\n", 0, start), 1
    closing, boundary = {"[": ("]", re.compile(r",\s*+\{")), "{": ("}", re.compile(r',\s*+"'))}[opening]
    waiting = ""
    for text in chain([head[start + 1 :]], texts):
        waiting, cut, tries = waiting + text, len(waiting + text), 0
        while tries < _CUTS_TRIED and (cut := waiting.rfind(",", 0, cut)) > 0:
            if boundary.match(waiting, cut):
                tries += 1
                with suppress(*INVALID):
                    block = parse(opening + waiting[:cut] + closing, number)
                    line, waiting = line + waiting.count("\n", 0, cut), waiting[cut + 1 :]
                    number = int(block.lines[-1]) + 1 if block else number
                    yield block
                    break
        if len(waiting) > 2 * MAX_LINE:
            break
    try:
        waiting = opening + waiting
        _, end = JSON.raw_decode(waiting)
        rest = waiting[end:] + "".join(islice(texts, 4))
        ends_well = re.match(r"\s*[,}]", rest) if head[:start].strip() else not rest.strip()
        if not ends_well or re.search(r"\}\s*\{", rest):
            raise json.JSONDecodeError("more follows the end of the document", waiting, end)
        yield parse(waiting[:end], number)
    except INVALID as error:
        place = line + getattr(error, "lineno", 1) - 1
        raise ManifestError(
            f"{name}, line {place}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')}), "
            "or an entry is over the limit of 1 MB."
        ) from None


def _array_parser(keys: RecordKeys) -> Callable[[str, int], Block]:
    """Regular entries are decoded straight to their type, and others one by one."""
    decoder = msgspec.json.Decoder(list[keys.kind])  # type: ignore[name-defined]

    def parse(text: str, first: int) -> Block:
        with suppress(*INVALID):
            return keys.regular_block(decoder.decode(text), first)
        records = JSON.decode(text)
        return keys.block(records, range(first, first + len(records)))

    return parse


def _parse_pairs(text: str, first: int) -> Block:
    pairs = _PAIRS.decode(text)
    return _block_of(pairs, range(first, first + len(pairs)))


def _first_entries(head: str, start: int) -> list[Any]:
    entries: list[Any] = []
    with suppress(*INVALID):
        while len(entries) < HEAD_ROWS and (start := head.find("{", start)) >= 0:
            entry, start = JSON.raw_decode(head, start)
            entries.append(entry)
    return entries


def _detect(head: str, sample: list[Any]) -> str:
    if head.lstrip()[0] == "[":
        return "json"
    if re.match(rf'\s*\{{\s*"[^"\n]*{IMAGE_EXTENSION}"\s*:', head):
        return "doctr"
    if _DATA_LIST.search(head):
        return "mmocr"
    return "jsonl" if any(isinstance(record, dict) for record in sample) else "doctr"


def sniff_json(file: TextFile, parsing: Parsing) -> RowStream:
    name, texts = file.name, file.pieces()
    head = "".join(islice(texts, 3))
    sample = [_parsed(line) for line in islice(filter(str.strip, head.split("\n")), HEAD_ROWS)]
    dialect = parsing.dialect or _detect(head, sample)
    if dialect == "jsonl":
        pieces = (head[at : at + MAX_LINE // 4] for at in range(0, len(head), MAX_LINE // 4))
        return _json_lines(name, chain(pieces, texts), sample, parsing)
    if dialect != "json" and '"textrecog"' not in head and (found := _DETECTION.search(head)):
        raise ManifestError(f"{name} is a detection file: it has {found[0].rstrip(': ')}. {NOT_CROPS}")
    opening = {
        "mmocr": _DATA_LIST,
        "json": re.compile(r"^\s*\["),
        "doctr": re.compile(r"^\s*\{(?=\s*\"[^\n]*?\"\s*:\s*[^\[{\s])"),
    }
    if not (found := opening[dialect].search(head)):
        raise ManifestError(
            f"{name} is JSON, but no list of records, MMOCR file with a data_list, or docTR object of paths and labels."
        )
    start = found.end() - 1
    if dialect == "doctr":
        # Class ids are kept in such an object too, as numbers.
        labels = "text" if re.match(r'\s*\{\s*"[^"]*"\s*:\s*"', head) else None
        blocks = _entries(name, head, start, texts, _parse_pairs)
        return RowStream(dialect, "docTR's JSON: an object of paths and labels", blocks, labels, "images", unit="entry")
    keys = (_MmocrKeys if dialect == "mmocr" else RecordKeys)(name, _first_entries(head, start), parsing)
    blocks = _entries(name, head, start, texts, _array_parser(keys))
    if dialect == "json":
        return keys.stream(dialect, "a JSON list", blocks)
    split = f", with the split in {excerpt(keys.choice.split.heading)}" if keys.choice.split else ""
    return RowStream(dialect, f"MMOCR's JSON{split}", blocks, "text", unit="entry", column_options=["split_column"])
