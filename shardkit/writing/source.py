"""Fetch and check the images of some rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardkit.errors import Fault
from shardkit.images import Recipe
from shardkit.images.common import Stored
from shardkit.storage import Root

_BATCH_BYTES = 1_500_000


def file_names(paths: list[bytes]) -> list[str]:
    """Turn paths as a manifest spells them into names in its root."""
    return b"\0".join(paths).decode().replace("\\", "/").split("\0") if paths else []


@dataclass(frozen=True)
class Source:
    root: Root
    witnesses: tuple[str, ...] = ()

    def images(self, paths: list[bytes], recipe: Recipe) -> Iterator[tuple[int, Stored | Fault]]:
        """Yield (position, image or fault) in any order. The read is the existence check."""
        positions, files, held = [], [], 0
        for at, data in self.root.read(file_names(paths), self.witnesses):
            if not isinstance(data, bytes):
                yield at, data
                continue
            positions.append(at)
            files.append(data)
            held += len(data)
            if held > _BATCH_BYTES:
                yield from zip(positions, recipe.apply(files), strict=True)
                positions, files, held = [], [], 0
        yield from zip(positions, recipe.apply(files), strict=True)
