"""Users' text and numbers, fit for a message: with no secrets and no control codes."""

import json
import logging
import re
import shlex
import sys

from shardkit.redaction import redact_line, redact_within

logger = logging.getLogger("shardkit")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _redacted(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_within(record.getMessage()), None
    return True


logger.addFilter(_redacted)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on, as JSON does."""
    return text if text.isprintable() else _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def shell_word(text: str) -> str:
    """Quote a user's text for a command that a message advises."""
    return printable(shlex.quote(text))


def safe_lines(message: str) -> str:
    """Make a message of several lines fit for a terminal."""
    return "\n".join(map(printable, redact_within(message).split("\n")))


def remark(message: str, quiet: bool) -> None:
    """Tell the user what was decided for them, even in a program that has not set up logging."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif not quiet:
        sys.stderr.write(safe_lines(message) + "\n")


def excerpt(text: str, width: int = 100) -> str:
    """Quote a piece of a user's file in a message."""
    text = redact_line(text)
    return repr(text[:width]) + ("..." if len(text) > width else "")


json_string = json.encoder.encode_basestring
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def json_line(value: object) -> str:
    """Return one line of JSON that keeps every script readable and is safe on a terminal."""
    return printable(_encode_json(value))


def human_size(size: float) -> str:
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
