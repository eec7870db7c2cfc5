"""Manifests whose rows are records with named fields: JSON Lines, JSON documents and Parquet."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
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
from shardkit.text import IMAGE_EXTENSION, excerpt

_SAMPLE = 200
_CUTS_TRIED = 8
_DATA_LIST = re.compile(r'"data_list"\s*:\s*\[')
_DETECTION = re.compile(r'"(?:imgToAnns|anns|annotations|categories|polygons?|bbox)"\s*:|"text(?:det|spotting)"')
# Numbers stay as they were typed.
_AS_TYPED: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda name: None}
_JSON = json.JSONDecoder(**_AS_TYPED)
_PAIRS = json.JSONDecoder(**_AS_TYPED, object_pairs_hook=tuple)  # keeps repeated keys
_INVALID = ValueError, RecursionError, msgspec.DecodeError

Pair = tuple[Any, Any]


class _Instance(msgspec.Struct, gc=False):
    text: str


class _Crop(msgspec.Struct, gc=False):
    img_path: str
    instances: tuple[_Instance]


def _label(value: Any) -> str | None:
    if isinstance(value, list) and all(re.fullmatch("[0-9]+", str(item)) for item in value):
        return " ".join(map(str, value))
    return str(value) if type(value) in (str, int) else None


def _rows(pairs: Sequence[Pair], numbers: Sequence[int]) -> Rows:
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


def _parsed(text: str) -> Any:
    with suppress(*_INVALID):
        return _JSON.decode(text)
    return None


class _Fields:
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


def _json_lines(name: str, texts: Iterator[str], sample: list[Any], parsing: Parsing) -> Listing:
    fields = _Fields(name, sample, parsing)
    decoder = msgspec.json.Decoder(fields.kind)

    def parse(block: lines.Block) -> Rows:
        with suppress(*_INVALID):
            if len(records := decoder.decode_lines(block.text)) == block.size:
                return Rows(*fields.columns(records), range(block.line, block.line + block.size)).storable()
        filled = {at: line for at, line in enumerate(block.text.split("\n"), block.line) if line.strip(lines.BLANK)}
        return _rows([fields.pair(_parsed(line) or line) for line in filled.values()], list(filled))

    description = f"JSON Lines, with {fields.choice.description}"
    return Listing("jsonl", description, map(parse, lines.blocks(texts, name)), fields.choice.labels)


def _entries(
    name: str, head: str, start: int, texts: Iterator[str], parse: Callable[[str, int], Rows]
) -> Iterator[Rows]:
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
                with suppress(*_INVALID):
                    rows = parse(opening + waiting[:cut] + closing, number)
                    line, waiting = line + waiting.count("\n", 0, cut), waiting[cut + 1 :]
                    number = rows.lines[-1] + 1 if rows else number
                    yield rows
                    break
        if len(waiting) > 2 * lines.MAX_LINE:
            break
    try:
        _, end = _JSON.raw_decode(waiting := opening + waiting)
        rest = waiting[end:] + "".join(islice(texts, 4))
        if not (re.match(r"\s*[,}]", rest) if head[:start].strip() else not rest.strip()) or re.search(
            r"\}\s*\{", rest
        ):
            raise json.JSONDecodeError("more follows the end of the document", waiting, end)
        yield parse(waiting[:end], number)
    except _INVALID as error:
        place = line + getattr(error, "lineno", 1) - 1
        raise ManifestError(
            f"{name}, line {place}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')}), "
            "or an entry is over the limit of 1 MB."
        ) from None


def _array_parser(
    kind: Any, columns: Callable[[list[Any]], tuple[list[str], list[str]]], pair: Callable[[Any], Pair]
) -> Callable[[str, int], Rows]:
    """Regular entries are decoded straight to `kind`, and others one by one."""
    decoder = msgspec.json.Decoder(list[kind])

    def parse(text: str, first: int) -> Rows:
        with suppress(*_INVALID):
            records = decoder.decode(text)
            return Rows(*columns(records), range(first, first + len(records))).storable()
        pairs = list(map(pair, _JSON.decode(text)))
        return _rows(pairs, range(first, first + len(pairs)))

    return parse


def _crop_columns(crops: list[_Crop]) -> tuple[list[str], list[str]]:
    return [crop.img_path for crop in crops], [crop.instances[0].text for crop in crops]


def _crop_pair(record: Any) -> Pair:
    match record:
        case {"img_path": path, "instances": [{"text": label}]}:
            return path, label
        case {"img_path": path, "instances": [_, _, *_]}:
            return path, {}
        case {"img_path": path}:
            return path, None
    return None, record


def _parse_pairs(text: str, first: int) -> Rows:
    pairs = _PAIRS.decode(text)
    return _rows(pairs, range(first, first + len(pairs)))


def _first_entries(head: str, start: int) -> Iterator[Any]:
    with suppress(*_INVALID):
        while (start := head.find("{", start)) >= 0:
            record, start = _JSON.raw_decode(head, start)
            yield record


def _detect(head: str, sample: list[Any]) -> str:
    if head.lstrip()[0] == "[":
        return "json"
    if re.match(rf'\s*\{{\s*"[^"\n]*{IMAGE_EXTENSION}"\s*:', head):
        return "doctr"
    if _DATA_LIST.search(head):
        return "mmocr"
    return "jsonl" if any(isinstance(record, dict) for record in sample) else "doctr"


def read_json(name: str, head: str, texts: Iterator[str], parsing: Parsing) -> Listing:
    """`head` is the start of the file, and `texts` the rest."""
    sample = [_parsed(line) for line in islice(filter(str.strip, head.split("\n")), _SAMPLE)]
    dialect = parsing.dialect or _detect(head, sample)
    if dialect == "jsonl":
        step = lines.MAX_LINE // 4
        return _json_lines(
            name, chain((head[at : at + step] for at in range(0, len(head), step)), texts), sample, parsing
        )
    if dialect != "json" and (found := _DETECTION.search(head)):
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
    start, labels, folder = found.end() - 1, "text", None
    if dialect == "mmocr":
        parse, description = _array_parser(_Crop, _crop_columns, _crop_pair), "MMOCR's JSON"
    elif dialect == "doctr":
        parse, description, folder = _parse_pairs, "docTR's JSON: an object of paths and labels", "images"
        # Class ids are kept in such an object too, as numbers.
        labels = "text" if re.match(r'\s*\{\s*"[^"]*"\s*:\s*"', head) else ""
    else:
        fields = _Fields(name, list(islice(_first_entries(head, start), _SAMPLE)), parsing)
        parse, labels = _array_parser(fields.kind, fields.columns, fields.pair), fields.choice.labels or ""
        description = f"a JSON list, with {fields.choice.description}"
    return Listing(
        dialect, description, _entries(name, head, start, texts, parse), labels or None, folder, unit="entry"
    )


def read_parquet(name: str, file: IO[bytes], parsing: Parsing) -> Listing:
    arrow = MissingExtra.load("pyarrow", "Reading Parquet", "parquet")
    parquet = MissingExtra.load("pyarrow.parquet", "Reading Parquet", "parquet")

    def batches(size: int, columns: list[str] | None = None) -> Iterator[Any]:
        try:
            yield from parquet.ParquetFile(file).iter_batches(size, columns=columns, use_threads=False)
        except (arrow.ArrowException, OSError) as error:
            raise ManifestError(f"cannot read {name} as Parquet: {error}") from None

    fields = _Fields(name, [row for batch in islice(batches(_SAMPLE), 1) for row in batch.to_pylist()], parsing)

    def blocks() -> Iterator[Rows]:
        first = 1
        for batch in batches(8192, [fields.path, fields.label]):
            pairs = list(zip(batch[fields.path].to_pylist(), batch[fields.label].to_pylist(), strict=True))
            yield _rows(pairs, range(first, first := first + len(pairs)))

    description = f"Parquet, with {fields.choice.description}"
    return Listing("parquet", description, blocks(), fields.choice.labels, unit="entry")
