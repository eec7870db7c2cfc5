"""Take passwords and signatures out of URLs, however they are spelled, before they are stored or shown.

Every error and every log record passes through `redact_within`. What is left of a URL is for people: two images
may look the same afterwards, and `hidden_query` tells them apart.
"""

import hashlib
import re
from urllib.parse import unquote

from shardkit.names import IMAGE_EXTENSION, IMAGE_NAME

SECRET_NAME = re.compile(r"sig|token|key|secret|cred|auth|pass|pwd|session|policy|expires|cookie|^x-", re.I)
# These surely prove who asks, and say nothing of which image is meant. The short ones are Azure's.
_CREDENTIAL = re.compile(
    r"(?i)x-(?:amz|goog|oss|cos)-.*|s(?:[etpvri]|pr|ip|k[a-z]+)|key-pair-id|googleaccessid|.*(?:api|access)[-_]?key.*"
    r"|.*(?:sig|signature|token|secret|credentials?|auth|pass(?:word)?|pwd|policy|expires|cookie)"
)

_SCHEMES = r"https?|s?ftps?|ssh|s3a?|gs|gcs|az|abfss?|wasbs?"
# JSON may escape a URL's marks, Windows turns its slashes round, and pathlib leaves one of the two after the scheme.
_JSON_ESCAPE = re.compile(r"\\+(?:u00(2[6fF]|3[adfADF]|40)|(?=/))")
_START = re.compile(rf"(?i)\b({_SCHEMES}):/+")
_USER = re.compile(
    r"(?<=://)(?:[^/]*@"
    r"|[^/:\[]*:(?![0-9]*(?:/|$)|:)[^@]*@"  # a password with a slash in it: after the colon comes no port or chain
    r"|[^/:\[]*:[0-9]*[A-Za-z][^/]*$)"  # one in a line that is cut before the host
    r"|(?:^|(?<=^//))[A-Za-z][\w.-]*:[^/@]+@(?=[\w.-]+[:/])"  # one with no scheme, as scp takes it
)
_CONTAINER = re.compile(r"(?i)(?:abfs|wasb)s?://[a-z0-9$-]+@")  # Azure names it where others name a user
_QUERY = re.compile(r"((?:https?|az|abfss?|wasbs?)://[^?#]*)(?:\?|#(?=[^#]*=))(.*)", re.I | re.S)
_URL = re.compile(r"\b\w{1,16}:(?:[/\\]|[^\s/@'\"<>]{1,200}@)[^\s'\"<>]+")
# In a message, a query is known by its own form: its URL may lack the scheme, or have a space or a quote before it.
_ANY_QUERY = re.compile(rf"({IMAGE_EXTENSION}(?=\?)|(?=\?[\w.%~&-]+=))\?([^\s'\"<>]+)")
_PATH_PARAMETER = re.compile(r";([\w.-]{1,64})=[^;/?#&\s'\"<>]*")  # as in a.png;jsessionid=1F
_SESSION = re.compile(r"(?i).*sess(?:ion)?[-_]?(?:id|key)?|sid")
_DIGEST = re.compile("~[0-9a-f]{16}")


def _plainly_spelled(location: str) -> str:
    if "\\" in location:
        location = _JSON_ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else "", location)
        location = location.replace("\\", "/")
    return _START.sub(r"\1://", location)


def _is_public(parameter: str) -> bool:
    name, _, value = parameter.partition("=")
    if _DIGEST.fullmatch(value):
        return True
    if SECRET_NAME.search(name):
        return False
    if IMAGE_NAME.search(value):  # which may be a URL of its own, behind a proxy
        inner = unquote(value)
        return "?" not in inner and without_path_secrets(_without_user(inner)) == inner
    # Every CDN has its own name for a signature, but none is short.
    return len(value or name) < (16 if value.isdigit() else 8)


def _public_query(query: str) -> str:
    """Return what may be shown of a query, with its question mark."""
    kept = list(filter(_is_public, query.split("&")))
    return "?" + "&".join(kept) if kept else ""


def without_path_secrets(text: str) -> str:
    """Take out each `;name=value` that proves who asks."""
    if ";" not in text:
        return text
    return _PATH_PARAMETER.sub(
        lambda found: "" if _SESSION.fullmatch(found[1]) or _CREDENTIAL.fullmatch(found[1]) else found[0], text
    )


def _without_user(url: str) -> str:
    return _USER.sub(lambda found: found[0] if _is_container(url, found.end()) else "", url)


def _is_container(url: str, end: int) -> bool:
    return any(found.end() == end for found in _CONTAINER.finditer(url))


def redact(location: str) -> str:
    """Return a path or URL without its user, password and signature. One that has none stays as it is spelled."""
    if ":" not in location:
        return location
    plain = _plainly_spelled(location)
    shown = _without_user(plain)
    if ";" in shown and re.search("(?i)https?://", shown):  # elsewhere it is part of a file's name
        shown = without_path_secrets(shown)
    if (found := _QUERY.search(shown)) and (query := _public_query(found[2])) != f"?{found[2]}":
        shown = shown[: found.end(1)] + query
    return location if shown == plain else shown


def redact_image(location: str) -> str:
    """As `redact`, but in a URL that names no image file, what may be the image's id stays as a digest."""
    if "?" in location and (found := _QUERY.search(plain := _plainly_spelled(location))):
        parameters = found[2].split("&")
        for at, parameter in enumerate(parameters):
            name, equals, _ = parameter.partition("=")
            if _stays_as_digest(found[1], parameter):
                digest = hashlib.sha256(parameter.encode()).hexdigest()[:16]
                parameters[at] = f"{name if equals else 'id'}=~{digest}"
        if (query := "&".join(parameters)) != found[2]:
            location = plain[: found.start(2)] + query
    return redact(location)


def _stays_as_digest(file: str, parameter: str) -> bool:
    name = parameter.partition("=")[0]
    may_be_id = name.lower() == "key" or not SECRET_NAME.search(name)
    return may_be_id and not IMAGE_NAME.search(file) and not _is_public(parameter)


def hidden_query(location: str) -> str:
    """Return the parameters that `redact_image` leaves no trace of, and that may yet say which image is meant."""
    if "?" not in location or not (found := _QUERY.search(_plainly_spelled(location))):
        return ""
    hidden = (one for one in found[2].split("&") if not _is_public(one) and not _stays_as_digest(found[1], one))
    return "&".join(sorted(one for one in hidden if not _CREDENTIAL.fullmatch(one.partition("=")[0])))


def redact_within(message: str) -> str:
    """Redact each URL in a longer text, and all that looks like the query of one."""
    message = without_path_secrets(_URL.sub(lambda found: redact(found[0]), message))
    return _ANY_QUERY.sub(lambda found: found[1] + _public_query(found[2]), message) if "?" in message else message


def redact_line(line: str) -> str:
    """Redact a piece of a manifest, in which a URL may hold spaces and quotes."""
    return redact_within("\t".join(map(redact, line.split("\t"))))
