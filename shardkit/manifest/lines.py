"""Bytes in, blocks of whole lines out."""

import codecs
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import webencodings

from shardkit.errors import ManifestError

MAX_LINE = 1_000_000


class Block(NamedTuple):
    line: int  # the number of the first line
    text: str  # every line ends in LF


def decode(chunks: Iterable[bytes], name: str, encoding: str, option: str = "--encoding") -> Iterator[str]:
    """Decode strictly. A byte order mark wins over `encoding`."""
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
    line = 1
    fix = f"If it is a text file, name its encoding, as in {option} gb18030, cp1252 or utf-16-le, or save it as UTF-8."
    try:
        for chunk in chunks:
            text = decoder.decode(chunk)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ManifestError(f"{name}, line {line}: a NUL byte, so this is a binary file or UTF-16. {fix}")
            line += text.count("\n")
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
            yield _tidy(line, text)
            line += text.count("\n")
    if rest:
        yield _tidy(line, rest + "\n")


def _tidy(line: int, text: str) -> Block:
    if "\r" in text:
        # CR CR LF is what the csv module writes on Windows when it is used carelessly.
        text = text.replace("\r\n", "\n").replace("\r\n", "\n")
    # Files that were joined with `cat` keep each one's byte order mark.
    return Block(line, text.replace("\n\ufeff", "\n").removeprefix("\ufeff"))
