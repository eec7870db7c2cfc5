"""Users' text made safe to store and to show: no secrets, no control codes."""

import hashlib
import json
import re

IMAGE_EXTENSION = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|jp2|avif|mpo)"
IMAGE_NAME = re.compile(rf"{IMAGE_EXTENSION}(?:\?\S*)?$")
POINT_ZERO = re.compile(r"\.0++(?![0-9])")  # after a whole number that was saved as a float
SECRET_NAME = re.compile(r"sig|token|key|secret|cred|auth|pass|pwd|session|policy|expires|cookie|^x-", re.I)

# The second form is a password with a slash in it: after the colon comes no port, and no link of a chain.
_USER = re.compile(r"(?<=://)(?:[^/]*@|[^/:\[]*:(?![0-9]*(?:/|$)|:)[^@]*@)")
_QUERY = re.compile(r"(https?://[^?]*)\?(.*)", re.I | re.S)
_URL = re.compile(r"\w{1,16}://[^\s'\"<>]+")
_DIGEST = re.compile("~[0-9a-f]{16}")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _is_public(parameter: str) -> bool:
    name, _, value = parameter.partition("=")
    # Every CDN has its own name for a signature, but none is short.
    is_short = len(value or name) < (16 if value.isdigit() else 8)
    return bool(_DIGEST.fullmatch(value) or (not SECRET_NAME.search(name) and (is_short or IMAGE_NAME.search(value))))


def redact(location: str) -> str:
    """Return a path or URL without its user, password and signature."""
    if "://" not in location:
        return location
    location = _USER.sub("", location)
    if found := _QUERY.search(location):
        kept = "&".join(filter(_is_public, found[2].split("&")))
        return location[: found.end(1)] + (kept and "?" + kept)
    return location


def redact_image(location: str) -> str:
    """As `redact`, but where only the query tells one image from another, what may be its id stays as a digest."""
    if (found := _QUERY.search(location)) and not IMAGE_NAME.search(found[1]):
        parameters = found[2].split("&")
        for at, (name, _, _) in enumerate(parameter.partition("=") for parameter in parameters):
            if not _is_public(parameters[at]) and (name.lower() == "key" or not SECRET_NAME.search(name)):
                digest = hashlib.sha256(parameters[at].encode()).hexdigest()[:16]
                parameters[at] = f"{name if name != parameters[at] else 'id'}=~{digest}"
        location = location[: found.start(2)] + "&".join(parameters)
    return redact(location)


def redact_within(message: str) -> str:
    """Redact each URL in a longer text."""
    return _URL.sub(lambda found: redact(found[0]), message)


def redact_line(line: str) -> str:
    """Redact a piece of a manifest, in which a URL may hold spaces and quotes."""
    return redact_within("\t".join(map(redact, line.split("\t"))))


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on, as JSON does."""
    return text if text.isprintable() else _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def safe_lines(message: str) -> str:
    """Make a message of several lines fit for a terminal."""
    return "\n".join(map(printable, redact_within(message).split("\n")))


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
