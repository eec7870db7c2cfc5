"""Decode many small PNGs in one call of the decoder.

Most of libpng's time goes into setting up and into zlib. So the files are inflated by a faster
library, and their filtered rows laid one below the other in one uncompressed PNG. A filter looks
only left and up, so zeros to the right of a row and above an image change nothing.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shardkit.arrays import Array, stretches
from shardkit.images import pixels, png
from shardkit.images.common import PNG

_SHEET_BYTES = 200_000  # stays in the CPU's cache


def _sheet(files: list[bytes], heights: list[int], width: int, stored: int, channels: int) -> Iterator[Array]:
    rows, top, tops = np.zeros((sum(heights) + len(heights), 1 + width * stored), np.uint8), 1, []
    for lines, height in zip(map(png.lines, files), heights, strict=True):
        rows[top : top + height, : len(lines) // height] = np.frombuffer(lines, np.uint8).reshape(height, -1)
        tops.append(top)
        top += height + 1
    sheet = pixels.decode(png.of_lines(rows, stored), PNG, len(rows), width, channels)
    return (sheet[top : top + height] for top, height in zip(tops, heights, strict=True))


def decoded(files: Sequence[bytes], entries: Array, channels: int) -> Iterator[tuple[int, Array]]:
    """Yield (position, pixels) for the plain PNGs among stored images, unless they are interlaced or large."""
    sizes = entries["height"].astype(np.int64) * entries["width"] * entries["channels"]
    heights, widths = entries["height"].tolist(), entries["width"].tolist()
    for stored in 1, 3:
        own = np.flatnonzero((entries["format"] == PNG) & (entries["channels"] == stored) & (sizes < _SHEET_BYTES // 4))
        own = own[np.argsort(entries["width"][own], kind="stable")]
        # Images that share a sheet are within a factor of two in width, so that little of it is padding.
        sheets = np.cumsum(sizes[own]) // _SHEET_BYTES + np.log2(entries["width"][own]).astype(np.int64)
        for group in stretches(own, sheets):
            if chosen := [at for at in group.tolist() if not files[at][png.INTERLACED]]:
                images = _sheet(
                    [files[at] for at in chosen], [heights[at] for at in chosen], widths[chosen[-1]], stored, channels
                )
                yield from ((at, image[:, : widths[at]]) for at, image in zip(chosen, images, strict=True))
