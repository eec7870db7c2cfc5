"""Bytes in, blocks of whole lines out."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from io import BufferedReader
from itertools import chain, islice
from typing import IO, Any, NamedTuple, cast

import numpy as np
import webencodings

from shardkit.errors import ManifestError
from shardkit.text import IMAGE_EXTENSION

MAX_LINE = 1_000_000
BLANK = ' \t,;|"\xa0\u3000\x1a'  # a spreadsheet saves an empty row as its separators
_SAMPLE_LINES = 200
_SAMPLE_WIDTH = 20_000


class Block(NamedTuple):
    line: int  # the number of the first line
    size: int  # in lines
    text: str  # every line ends in LF


class Sample:
    """The first lines of a file that are not blank, from which its dialect is chosen."""

    def __init__(self, block: Block) -> None:
        numbered = enumerate(block.text.split("\n"), block.line)
        filled = ((number, line[:_SAMPLE_WIDTH]) for number, line in numbered if line.strip(BLANK))
        self.lines = dict(islice(filled, _SAMPLE_LINES))
        self.with_image = list(filter(re.compile(IMAGE_EXTENSION + r"\b").search, self.lines.values()))
        numbers = range(block.line, max(self.lines, default=0) + 1)
        self.block = Block(block.line, len(numbers), "".join(self.lines.get(at, "") + "\n" for at in numbers))

    def blocks_from(self, line: int, blocks: Iterator[Block], remarks: list[str]) -> Iterator[Block]:
        """Leave out a title or header. `blocks` start with the sample's."""
        first = next(blocks)
        if line > min(self.lines):
            remarks.append(f"the lines before line {line} are taken as a title or header")
        skipped = line - first.line
        return chain([Block(line, first.size - skipped, first.text.split("\n", skipped)[-1])], blocks)


def chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    """Yield a file's bytes, unpacked if it is gzipped."""
    stream = gzip.GzipFile(fileobj=file) if cast(BufferedReader, file).peek(2)[:2] == b"\x1f\x8b" else file
    try:
        while chunk := stream.read(1 << 18):
            yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise ManifestError(f"cannot read {name} to its end: {error}. Copy or download it again.") from None


def occurrences(character: str, text: str) -> int:
    """Count an ASCII character, four times as fast as `str.count` does."""
    return int(np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) == ord(character)))


@cache
def _codec(encoding: str) -> Any:
    return webencodings.Encoding(encoding, codecs.lookup(encoding))


def decode(chunks: Iterable[bytes], name: str, encoding: str, option: str = "--encoding") -> Iterator[str]:
    """Decode strictly. A byte order mark wins over `encoding`."""
    decoder = webencodings.IncrementalDecoder(_codec(encoding), "strict")
    line = 1
    fix = f"If it is a text file, name its encoding, as in {option} gb18030, cp1252 or utf-16-le, or save it as UTF-8."
    try:
        for chunk in chunks:
            text = decoder.decode(chunk)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ManifestError(f"{name}, line {line}: a NUL byte, so this is a binary file or UTF-16. {fix}")
            line += occurrences("\n", text)
            yield text
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise ManifestError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not {error.encoding}, "
            f"so the file is binary or in another encoding. {fix}"
        ) from None
    except UnicodeError as error:
        raise ManifestError(f"{name}, line {line}: not {encoding} ({error}). {fix}") from None


def decode_whole(data: bytes, name: str, encoding: str, option: str = "--encoding") -> str:
    with suppress(UnicodeError):
        text: str = webencodings.decode(data, _codec(encoding), "strict")[0]
        if "\0" not in text:
            return text
    return "".join(decode([data], name, encoding, option))  # which says what is wrong


def blocks(texts: Iterable[str], name: str) -> Iterator[Block]:
    """Regroup pieces of text, each under `MAX_LINE`, by lines. Only LF and CRLF end a line."""
    line, rest = 1, ""
    for text in texts:
        text = rest + text
        head = text.partition("\n")[0]
        if line == 1 and "\r" in head.rstrip("\r"):
            raise ManifestError(f"{name}: its lines end in CR alone, as on old Macs. Save it with LF or CRLF endings.")
        if len(head.encode(errors="replace")) > MAX_LINE:
            raise ManifestError(f"{name}, line {line}: over the limit of 1 MB a line. A manifest has one image a line.")
        end = text.rfind("\n") + 1
        text, rest = text[:end], text[end:]
        if text:
            yield (block := _tidy(line, text))
            line += block.size
    if rest:
        yield _tidy(line, rest + "\n")


def _tidy(line: int, text: str) -> Block:
    if "\r" in text:
        # CR CR LF is what the csv module writes on Windows when it is used carelessly.
        text = text.replace("\r\n", "\n").replace("\r\n", "\n")
    # Files that were joined with `cat` keep each one's byte order mark.
    return Block(line, occurrences("\n", text), text.replace("\n\ufeff", "\n").removeprefix("\ufeff"))
