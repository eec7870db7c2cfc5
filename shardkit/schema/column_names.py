"""What a column is called: by its user, and in blocks and sidecars."""

import re
from urllib.parse import quote

MAX_COLUMNS, MAX_FILE_COLUMNS, MAX_NAME_BYTES = 100, 8, 64
_PREFIX = "column_"
# The names that a sample, a batch or a record has already, and the numbers by which columns with no heading go.
_TAKEN = re.compile(
    r"(?i)image|label|label_length|text|path|row|split|width|height|index|source|epoch|position|mask|[0-9]+"
    r"|image/(?:encoded|format|height|width|channels|filename|text|(?:class|segmentation|label)(?:/.*)?)"
)


def stored_name(heading: str, type_name: str | None = None) -> str:
    """Return the name that a column has in a dataset. Masks may be called "mask", as those of a label are."""
    is_taken = _TAKEN.fullmatch(heading) and not heading == type_name == "mask"
    return _PREFIX + heading if is_taken else heading


def heading_of(name: str) -> str:
    """Undo `stored_name`."""
    heading = name.removeprefix(_PREFIX)
    return heading if _TAKEN.fullmatch(heading) else name


def is_same_column(first: str, second: str) -> bool:
    return heading_of(first).casefold() == heading_of(second).casefold()


def cell_name(column: str) -> str:
    """Return the name of a column's cells. It is ASCII, as a sidecar's header must be."""
    return f"column/{quote(column, safe='')}"
