"""JSON manifests. A document is streamed, so that one of any size takes little memory."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec

from shardkit.errors import ManifestError
from shardkit.runtime.names import IMAGE_EXTENSION
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.columns import NOT_CROPS
from shardkit.sources.readers.lines import HEAD_ROWS, MAX_LINE, TextFile
from shardkit.sources.readers.records import AS_TYPED, INVALID, JSON, Pair, RecordKeys, block_of, parsed, sniff_lines

_CUTS_TRIED = 8
_DATA_LIST = re.compile(r'"data_list"\s*:\s*\[')
_DETECTION = re.compile(r'"(?:imgToAnns|anns|annotations|categories|polygons?|bbox)"\s*:|"text(?:det|spotting)"')
_PAIRS = json.JSONDecoder(**AS_TYPED, object_pairs_hook=tuple)  # keeps repeated keys


class _Instance(msgspec.Struct, gc=False):
    text: str


class _Crop(msgspec.Struct, gc=False):
    img_path: str
    instances: tuple[_Instance]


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
        _, end = JSON.raw_decode(waiting := opening + waiting)
        rest = waiting[end:] + "".join(islice(texts, 4))
        if not (re.match(r"\s*[,}]", rest) if head[:start].strip() else not rest.strip()) or re.search(
            r"\}\s*\{", rest
        ):
            raise json.JSONDecodeError("more follows the end of the document", waiting, end)
        yield parse(waiting[:end], number)
    except INVALID as error:
        place = line + getattr(error, "lineno", 1) - 1
        raise ManifestError(
            f"{name}, line {place}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')}), "
            "or an entry is over the limit of 1 MB."
        ) from None


def _array_parser(
    kind: Any, columns: Callable[[list[Any]], tuple[list[str], list[str]]], pair: Callable[[Any], Pair]
) -> Callable[[str, int], Block]:
    """Regular entries are decoded straight to `kind`, and others one by one."""
    decoder = msgspec.json.Decoder(list[kind])

    def parse(text: str, first: int) -> Block:
        with suppress(*INVALID):
            records = decoder.decode(text)
            return Block.of(*columns(records), range(first, first + len(records))).storable()
        pairs = list(map(pair, JSON.decode(text)))
        return block_of(pairs, range(first, first + len(pairs)))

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


def _parse_pairs(text: str, first: int) -> Block:
    pairs = _PAIRS.decode(text)
    return block_of(pairs, range(first, first + len(pairs)))


def _first_entries(head: str, start: int) -> Iterator[Any]:
    with suppress(*INVALID):
        while (start := head.find("{", start)) >= 0:
            record, start = JSON.raw_decode(head, start)
            yield record


def _detect(head: str, sample: list[Any]) -> str:
    if head.lstrip()[0] == "[":
        return "json"
    if re.match(rf'\s*\{{\s*"[^"\n]*{IMAGE_EXTENSION}"\s*:', head):
        return "doctr"
    if _DATA_LIST.search(head):
        return "mmocr"
    return "jsonl" if any(isinstance(record, dict) for record in sample) else "doctr"


def sniff(file: TextFile, parsing: Parsing) -> RowStream:
    name, texts = file.name, file.pieces()
    head = "".join(islice(texts, 3))
    sample = [parsed(line) for line in islice(filter(str.strip, head.split("\n")), HEAD_ROWS)]
    dialect = parsing.dialect or _detect(head, sample)
    if dialect == "jsonl":
        step = MAX_LINE // 4
        return sniff_lines(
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
        keys = RecordKeys(name, list(islice(_first_entries(head, start), HEAD_ROWS)), parsing)
        parse, labels = _array_parser(keys.kind, keys.columns, keys.pair), keys.choice.labels or ""
        description = f"a JSON list, with {keys.choice.description}"
    return RowStream(
        dialect, description, _entries(name, head, start, texts, parse), labels or None, folder, unit="entry"
    )
