"""Check many small JPEGs in one call of the decoder.

Setting the decoder up costs a quarter of checking a word crop. Crops that share their tables and
their number of blocks become the rows of one JPEG, with a restart marker between them. The
decoder is stricter with such a stack than with each crop alone, so a clean stack clears them all.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import cycle, islice
from operator import itemgetter
from typing import NamedTuple

from shardkit.arrays import pick
from shardkit.errors import BadImage
from shardkit.images import jpeg
from shardkit.images.common import Shape

_MAX_BYTES = 8192  # restart markers turn off the decoder's fast loop, which larger files gain more from
_FEWEST, _MOST = 8, 96
_RESTARTS = list(islice(cycle(bytes([0xFF, 0xD0 + number]) for number in range(8)), _MOST))
# The decoder tells of bytes that a row left unread only when it next looks for a marker, as after this comment.
_ENDING = b"\xff\xfe\x00\x02" + jpeg.END


class _Layout(NamedTuple):
    """A stack's header around its height."""

    before: bytes
    row_height: int
    after: bytes


@lru_cache(maxsize=4096)
def _layout(head: bytes) -> tuple[_Layout, Shape] | None:
    """Say how images stack that start with `head`, up to their coded data. None if they do not."""
    try:
        header = jpeg.walk(head)
    except BadImage:
        return None
    if not header or not header.shape or header.progressive or b"\xff\xdd\x00\x04" in header.tables:
        return None
    _, height, width, channels = header.shape
    scan, at = head[header.scan :], header.frame + 5
    if scan[2:5] != bytes([0, 6 + 2 * channels, channels]) or len(scan) != 8 + 2 * channels:
        return None
    sampling = header.tables[at + 6 : at + 15 : 3] if channels == 3 else b"\x11"
    across, down = 8 * max(1, *(both >> 4 for both in sampling)), 8 * max(1, *(both & 15 for both in sampling))
    units = -(-width // across) * -(-height // down)
    if units * across > 65500:
        return None
    after = struct.pack(">H", units * across) + header.tables[at + 4 :] + struct.pack(">2sHH", b"\xff\xdd", 4, units)
    return _Layout(header.tables[:at], down, after + scan), header.shape


def _is_clean(layout: _Layout, scans: list[bytes]) -> bool:
    pieces = [b""] * (2 * len(scans))
    pieces[0::2], pieces[1::2] = scans, _RESTARTS[: len(scans)]
    height = struct.pack(">H", layout.row_height * (len(scans) + 1))
    # Only a restart counts a row's unread bytes, so one more row must follow the last.
    return not jpeg.complaint(b"".join([layout.before, height, layout.after, *pieces, scans[0], _ENDING]))


def cleared(files: Sequence[bytes]) -> Iterator[tuple[int, Shape]]:
    """Yield (position, shape) for those files that are shown to be sound, plain JPEGs. The rest may be anything."""
    by_head = defaultdict(list)
    for position, data in enumerate(files):
        if len(data) <= _MAX_BYTES and data[-2:] == jpeg.END and (at := data.find(jpeg.SCAN, 0, -4)) > 0:
            by_head[data[: at + 2 + data[at + 3]]].append(position)
    groups: dict[_Layout, tuple[list[int], list[Shape], list[bytes]]] = defaultdict(lambda: ([], [], []))
    for head, members in by_head.items():
        # A header that is one of a kind, as with optimised tables, is not worth reading twice.
        if (len(members) > 1 or 2 * len(by_head) < len(files)) and head[:3] == jpeg.START and (found := _layout(head)):
            positions, shapes, scans = groups[found[0]]
            positions += members
            shapes += [found[1]] * len(members)
            scans += map(itemgetter(slice(len(head), -2)), pick(files, members))
    for layout, (positions, shapes, scans) in groups.items():
        stacks = -(-len(scans) // _MOST) if len(scans) >= _FEWEST else 0
        for first in range(stacks):
            if _is_clean(layout, scans[first::stacks]):
                yield from zip(positions[first::stacks], shapes[first::stacks], strict=True)
