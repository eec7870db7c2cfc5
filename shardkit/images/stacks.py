"""Check or decode many small JPEGs in one call of the decoder.

Setting the decoder up costs a quarter of decoding a word crop. Crops that share their tables and
their size in blocks are laid one below the other in one JPEG, with a restart marker between them.
The decoder is stricter with such a stack than with each crop alone, so a clean stack clears them
all. Brightness is decoded block by block, so a crop's grey pixels are the same in a stack.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import cycle, islice
from operator import itemgetter
from typing import NamedTuple

import simplejpeg

from shardkit.arrays import Array, pick
from shardkit.errors import BadImage
from shardkit.images import jpeg
from shardkit.images.common import Shape

_MAX_BYTES = 8192  # restart markers turn off the decoder's fast loop, which larger files gain more from
_MAX_HEIGHT, _MAX_PIXELS = 512, 100_000
_FEWEST, _MOST = 6, 120
_RESTARTS = list(islice(cycle(bytes([0xFF, 0xD0 + number]) for number in range(8)), _MOST))
# The decoder tells of bytes that a crop left unread only when it next looks for a marker, as after this comment.
_ENDING = b"\xff\xfe\x00\x02" + jpeg.END
_RESTART_INTERVAL, _ADOBE = b"\xff\xdd\x00\x04", b"Adobe"


class _Layout(NamedTuple):
    """A stack's header around its height."""

    before: bytes
    pitch: int  # a crop's height in whole blocks
    after: bytes


class _Run(NamedTuple):
    """Crops of one shape, next to each other in a stack."""

    shape: Shape
    positions: list[int]
    scans: list[bytes]


@lru_cache(maxsize=4096)
def _layout(head: bytes) -> tuple[_Layout, Shape] | None:
    """Say how images stack that start with `head`, up to their coded data. None if they do not."""
    try:
        header = jpeg.walk(head) if head.startswith(jpeg.START) else None
    except BadImage:
        return None
    if not header or not header.shape or header.progressive or _RESTART_INTERVAL in header.tables or _ADOBE in head:
        return None
    _, height, width, channels = header.shape
    scan, at = head[header.scan :], header.frame + 5
    if scan[2:5] != bytes([0, 6 + 2 * channels, channels]) or len(scan) != 8 + 2 * channels:
        return None
    across = down = 8
    if channels == 3:  # only the usual kind, whose first component is brightness at full size
        components = header.tables[at + 5 : at + 14]
        if components[::3] != b"\1\2\3" or components[4::3] != b"\x11\x11" or components[1] not in b"\x11\x12\x21\x22":
            return None
        across, down = 8 * (components[1] >> 4), 8 * (components[1] & 15)
    columns, rows = -(-width // across), -(-height // down)
    if height > _MAX_HEIGHT or rows * down * columns * across > _MAX_PIXELS:
        return None
    interval = _RESTART_INTERVAL + struct.pack(">H", rows * columns)
    after = struct.pack(">H", columns * across) + header.tables[at + 4 :] + interval + scan
    return _Layout(header.tables[:at], rows * down, after), header.shape


def _joined(layout: _Layout, runs: list[_Run]) -> bytes:
    scans = [scan for run in runs for scan in run.scans]
    pieces = [b""] * (2 * len(scans))
    pieces[0::2], pieces[1::2] = scans, _RESTARTS[: len(scans)]
    height = struct.pack(">H", layout.pitch * (len(scans) + 1))
    # Only a restart counts a crop's unread bytes, so one more must follow the last.
    return b"".join([layout.before, height, layout.after, *pieces, scans[0], _ENDING])


def _stacks(files: Sequence[bytes]) -> Iterator[tuple[_Layout, list[_Run]]]:
    by_head = defaultdict(list)
    for position, data in enumerate(files):
        if len(data) <= _MAX_BYTES and data[-2:] == jpeg.END and (at := data.find(jpeg.SCAN, 0, -4)) > 0:
            by_head[data[: at + 2 + data[at + 3]]].append(position)
    open_stacks: dict[_Layout, list[_Run]] = defaultdict(list)
    counts: dict[_Layout, int] = defaultdict(int)
    for head, members in by_head.items():
        # A header that is one of a kind, as with optimised tables, is not worth reading twice.
        if (len(members) > 1 or 2 * len(by_head) < len(files)) and (found := _layout(head)):
            layout, shape = found
            pieces = -(-len(members) // _MOST)
            for some in (members[first::pieces] for first in range(pieces)):
                if counts[layout] + len(some) > _MOST:
                    counts[layout] = 0
                    yield layout, open_stacks.pop(layout)
                counts[layout] += len(some)
                scans = list(map(itemgetter(slice(len(head), -2)), pick(files, some)))
                open_stacks[layout].append(_Run(shape, some, scans))
    yield from (stack for stack in open_stacks.items() if counts[stack[0]] >= _FEWEST)


def cleared(files: Sequence[bytes]) -> Iterator[tuple[list[int], Shape]]:
    """Yield (positions, shape) for those files that are shown to be sound, plain JPEGs. The rest may be anything."""
    for layout, runs in _stacks(files):
        if not jpeg.complaint(_joined(layout, runs)):
            yield from ((run.positions, run.shape) for run in runs)


def grey(files: Sequence[bytes]) -> Iterator[tuple[list[int], Array]]:
    """Yield (positions, count x height x width) for those stored images that stack."""
    for layout, runs in _stacks(files):
        try:
            stack = simplejpeg.decode_jpeg(_joined(layout, runs), "GRAY")
        except ValueError:  # one of them has harmless padding
            continue
        crops = stack.reshape(-1, layout.pitch, stack.shape[1])
        for (_, height, width, _), positions, _ in runs:
            yield positions, crops[: len(positions), :height, :width]
            crops = crops[len(positions) :]
