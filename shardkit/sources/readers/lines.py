"""From the bytes of a manifest to its lines of text."""

import codecs
import gzip
import hashlib
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import webencodings

from shardkit.errors import ManifestError
from shardkit.names import GZIP_START, IMAGE_EXTENSION

MAX_LINE = 1_000_000
BLANK = ' \t,;|"\xa0\u3000\x1a'  # a spreadsheet saves an empty row as its separators
HEAD_ROWS = 200  # that sniffing looks at
_HEAD_WIDTH = 20_000
_CR_BEFORE_ROW = re.compile(rf"\r(?=[^\r\n]*{IMAGE_EXTENSION}\b)")
_CR_IN_FIRST_LINE = re.compile(r"\s*+[^\r\n]*+\r++[^\n]")
_NO_LISTS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or another binary document. Save its table as CSV",
    (b"\xff\xd8\xff", b"\x89PNG"): "an image. Give a list of images, or their folder",
    (b"<?xml", b"<!DOCTYPE", b"<html"): "XML or HTML. Give a list with an image's path and its label on each line",
}


class Lines(NamedTuple):
    """Some whole lines of a file."""

    first: int  # the number of the first
    size: int  # in lines
    text: str  # every line ends in LF
    is_ended: bool = True  # False where the file's last line has no line end, as if it were cut short

    def joined(self, more: Lines) -> Lines:
        return Lines(self.first, self.size + more.size, self.text + more.text, more.is_ended)


class Head:
    """The first lines of a file that are not blank, from which its dialect is chosen."""

    def __init__(self, start: Lines) -> None:
        numbered = enumerate(start.text.split("\n"), start.first)
        filled = ((number, line[:_HEAD_WIDTH]) for number, line in numbered if line.strip(BLANK))
        self.by_number = dict(islice(filled, HEAD_ROWS))
        self.with_image = list(filter(re.compile(IMAGE_EXTENSION + r"\b").search, self.by_number.values()))
        numbers = range(start.first, max(self.by_number, default=0) + 1)
        self.lines = Lines(start.first, len(numbers), "".join(self.by_number.get(at, "") + "\n" for at in numbers))

    def before(self, first_row: int) -> dict[int, str]:
        return {number: line for number, line in self.by_number.items() if number < first_row}

    def since(self, first_row: int) -> list[str]:
        return [line for number, line in self.by_number.items() if number >= first_row]


class TextFile:
    """A manifest's text, unpacked if it is gzipped. Each pass starts afresh, so that sniffing can go first."""

    def __init__(self, file: IO[bytes], name: str, encoding: str) -> None:
        self._file, self.name, self._encoding = file, name, encoding
        self.sha256: str | None = None  # of the unpacked bytes, once a pass has come to their end

    def _chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        is_gzipped = self._file.read(2) == GZIP_START
        self._file.seek(0)
        stream = gzip.GzipFile(fileobj=self._file) if is_gzipped else self._file
        digest = None if self.sha256 else hashlib.sha256()
        try:
            while chunk := stream.read(1 << 18):
                if digest:
                    digest.update(chunk)
                yield chunk
        except (OSError, EOFError, zlib.error) as error:
            raise ManifestError(f"cannot read {self.name} to its end: {error}. Copy or download it again.") from None
        if digest:
            self.sha256 = digest.hexdigest()

    def pieces(self) -> Iterator[str]:
        """Yield the text in pieces of any length, with LF for each line end."""
        chunks = self._chunks()
        start = next(chunks, b"")
        _refuse_other_formats(self.name, start)
        return with_lf(_decode(chain([start], chunks), self.name, self._encoding))

    def lines(self, start: int = 1) -> Iterator[Lines]:
        """Yield the lines from number `start` on, many at a time."""
        for lines in whole_lines(self.pieces(), self.name):
            skipped = max(0, start - lines.first)
            if skipped < lines.size:
                yield Lines(
                    lines.first + skipped, lines.size - skipped, lines.text.split("\n", skipped)[-1], lines.is_ended
                )


def _refuse_other_formats(name: str, start: bytes) -> None:
    if b"\0" in start:  # as no list in UTF-8 has, so those need not load the readers of shards
        from shardkit.formats.foreign import format_of

        if format_of(start):
            raise ManifestError(f"{name} is a shard already. Run `shardkit index` on its folder to make a dataset.")
    for signatures, what in _NO_LISTS.items():
        if start.startswith(signatures):
            raise ManifestError(f"{name} is {what}.")


def occurrences(character: str, text: str) -> int:
    """Count an ASCII character, four times as fast as `str.count` does."""
    return int(np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) == ord(character)))


@cache
def _codec(encoding: str) -> Any:
    return webencodings.Encoding(encoding, codecs.lookup(encoding))


def _decode(chunks: Iterable[bytes], name: str, encoding: str, option: str = "--encoding") -> Iterator[str]:
    """Decode strictly. A byte order mark wins over `encoding`."""
    decoder = webencodings.IncrementalDecoder(_codec(encoding), "strict")
    line = 1
    fix = f"If it is a text file, name its encoding, as in {option} gb18030, cp1252 or utf-16-le, or save it as UTF-8."
    try:
        for chunk in chain(filter(None, chunks), [b""]):
            text = decoder.decode(chunk, final=not chunk)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ManifestError(f"{name}, line {line}: a NUL byte, so this is a binary file or UTF-16. {fix}")
            line += occurrences("\n", text)
            yield text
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
    return "".join(_decode([data], name, encoding, option))  # which says what is wrong


def with_lf(texts: Iterator[str]) -> Iterator[str]:
    """A CR alone ends a line if the first line ends so, or if a row follows it. Any other is part of a label."""
    first = next(texts)
    cr_alone = re.compile("\r") if _CR_IN_FIRST_LINE.match(first) else _CR_BEFORE_ROW
    held = ""  # the CRs at the end of a piece, which an LF may follow
    for piece in chain([first], texts):
        text = held + piece
        if "\r" in text:
            text, held = text.rstrip("\r"), text[len(text.rstrip("\r")) :]
            # CR CR LF is what the csv module writes on Windows when it is used carelessly.
            text = text.replace("\r\n", "\n").replace("\r\n", "\n")
            text = cr_alone.sub("\n", text) if "\r" in text else text
        yield text
    if held:
        yield "\n"


def whole_lines(texts: Iterable[str], name: str) -> Iterator[Lines]:
    """Regroup pieces of text, each under `MAX_LINE`, by lines."""
    line, rest = 1, ""
    for text in texts:
        text = rest + text
        head = text.partition("\n")[0]
        if len(head.encode(errors="replace")) > MAX_LINE:
            raise ManifestError(f"{name}, line {line}: over the limit of 1 MB a line. A manifest has one image a line.")
        end = text.rfind("\n") + 1
        text, rest = text[:end], text[end:]
        if text:
            yield (lines := _tidy(line, text))
            line += lines.size
    if rest := rest.rstrip("\x1a"):  # with which DOS ends a file
        yield _tidy(line, rest + "\n")._replace(is_ended=False)


def _tidy(line: int, text: str) -> Lines:
    # Files that were joined with `cat` keep each one's byte order mark.
    return Lines(line, occurrences("\n", text), text.replace("\n\ufeff", "\n").removeprefix("\ufeff"))


def most(texts: Collection[str], test: Callable[[str], object]) -> bool:
    """Sniffing goes by the majority, since any file may have a few bad rows."""
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)
