"""Take passwords and signatures out of URLs, before they are stored or shown."""

import hashlib
import re

from shardkit.names import IMAGE_NAME

SECRET_NAME = re.compile(r"sig|token|key|secret|cred|auth|pass|pwd|session|policy|expires|cookie|^x-", re.I)

# The second form is a password with a slash in it: after the colon comes no port, and no link of a chain.
_USER = re.compile(r"(?<=://)(?:[^/]*@|[^/:\[]*:(?![0-9]*(?:/|$)|:)[^@]*@)")
_QUERY = re.compile(r"(https?://[^?]*)\?(.*)", re.I | re.S)
_URL = re.compile(r"\w{1,16}://[^\s'\"<>]+")
_DIGEST = re.compile("~[0-9a-f]{16}")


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
        for at, parameter in enumerate(parameters):
            name, equals, _ = parameter.partition("=")
            if not _is_public(parameter) and (name.lower() == "key" or not SECRET_NAME.search(name)):
                digest = hashlib.sha256(parameter.encode()).hexdigest()[:16]
                parameters[at] = f"{name if equals else 'id'}=~{digest}"
        location = location[: found.start(2)] + "&".join(parameters)
    return redact(location)


def redact_within(message: str) -> str:
    """Redact each URL in a longer text."""
    return _URL.sub(lambda found: redact(found[0]), message)


def redact_line(line: str) -> str:
    """Redact a piece of a manifest, in which a URL may hold spaces and quotes."""
    return redact_within("\t".join(map(redact, line.split("\t"))))
