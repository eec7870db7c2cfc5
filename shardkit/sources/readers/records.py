"""Manifests of records with named keys: JSON Lines, JSON and Parquet. Each is streamed, and takes little memory."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

import msgspec

from shardkit.errors import ManifestError, MissingExtra
from shardkit.names import IMAGE_EXTENSION
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.cells import AS_TYPED, JSON, Number
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.boxes import NOT_CROPS
from shardkit.sources.readers.lines import BLANK, HEAD_ROWS, MAX_LINE, Lines, TextFile, whole_lines
from shardkit.sources.readers.record_keys import NO_KEY, MmocrKeys, RecordKeys, block_of

INVALID = ValueError, RecursionError, msgspec.DecodeError

_CUTS_TRIED = 8
_PARQUET_ROWS, _PARQUET_BYTES = 8192, 1 << 20  # at a time
_DATA_LIST = re.compile(r'"data_list"\s*:\s*\[')
_DETECTION = re.compile(
    r'"(?:imgToAnns|anns|annotations|categories|polygons?|b?box(?:es)?|points)"\s*:|"text(?:det|spotting)"'
)
_PAIRS = json.JSONDecoder(**AS_TYPED, object_pairs_hook=tuple)  # keeps repeated keys


def _parsed(text: str) -> Any:
    with suppress(*INVALID):
        return JSON.decode(text)
    return None


def _json_lines(name: str, texts: Iterator[str], sample: list[Any], parsing: Parsing) -> RowStream:
    keys = RecordKeys(name, sample, parsing)
    decoder = msgspec.json.Decoder(keys.kind, float_hook=Number)

    def parse(lines: Lines) -> Block:
        with suppress(*INVALID):
            if len(records := decoder.decode_lines(lines.text)) == lines.size:
                return keys.regular_block(records, lines.first)
        filled = {at: line for at, line in enumerate(lines.text.split("\n"), lines.first) if line.strip(BLANK)}
        return keys.block([_parsed(line) or line for line in filled.values()], list(filled))

    return keys.stream("jsonl", "JSON Lines", map(parse, whole_lines(texts, name)), unit="line")


def sniff_parquet(name: str, file: IO[bytes], parsing: Parsing) -> RowStream:
    arrow = MissingExtra.load("pyarrow", "Reading Parquet", "parquet")
    parquet = MissingExtra.load("pyarrow.parquet", "Reading Parquet", "parquet")

    def as_text(field: Any) -> Any:
        return field.with_type(arrow.string()) if getattr(field.type, "unit", None) == "ns" else field

    def values(table: Any) -> list[Any]:
        try:
            return list(table.to_pylist())
        except (ValueError, OverflowError) as error:
            raise ManifestError(f"cannot read {name} as Parquet: {error}") from None

    def batches(size: int, columns: list[str] | None = None) -> Iterator[Any]:
        try:
            for batch in parquet.ParquetFile(file).iter_batches(size, columns=columns, use_threads=False):
                # Python's own times have no nanoseconds.
                yield batch.cast(arrow.schema([as_text(field) for field in batch.schema]))
        except (arrow.ArrowException, OSError) as error:
            raise ManifestError(f"cannot read {name} as Parquet: {error}") from None

    head = list(islice(batches(HEAD_ROWS), 1))
    keys = RecordKeys(name, [row for batch in head for row in values(batch)], parsing, has_all_keys=True)
    used = list({*keys.keys.values(), *keys.further.values()} - {NO_KEY})
    row_bytes = 1 + sum(head[0][key].nbytes for key in used) // len(head[0])

    def blocks() -> Iterator[Block]:
        first = 1
        for batch in batches(max(1, min(_PARQUET_ROWS, _PARQUET_BYTES // row_bytes)), used):
            columns = ([""] * len(batch) if key == NO_KEY else values(batch[key]) for key in keys.keys.values())
            rows = list(zip(*columns, strict=True))
            further = {name: values(batch[key]) for name, key in keys.further.items()}
            yield block_of(rows, range(first, first + len(rows)), keys.choice.split, further)
            first += len(rows)

    return keys.stream("parquet", "Parquet", blocks())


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
    decoder = msgspec.json.Decoder(list[keys.kind], float_hook=Number)  # type: ignore[name-defined]

    def parse(text: str, first: int) -> Block:
        with suppress(*INVALID):
            return keys.regular_block(decoder.decode(text), first)
        records = JSON.decode(text)
        return keys.block(records, range(first, first + len(records)))

    return parse


def _parse_pairs(text: str, first: int) -> Block:
    pairs = _PAIRS.decode(text)
    return block_of(pairs, range(first, first + len(pairs)))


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
    keys = (MmocrKeys if dialect == "mmocr" else RecordKeys)(name, _first_entries(head, start), parsing)
    blocks = _entries(name, head, start, texts, _array_parser(keys))
    if dialect == "json":
        return keys.stream(dialect, "a JSON list", blocks)
    split = f", with the split in {excerpt(keys.choice.split.heading)}" if keys.choice.split else ""
    stream = keys.stream(dialect, "", blocks)
    return stream._replace(description=f"MMOCR's JSON{split}", label_kind="text", column_options=["split_column"])
