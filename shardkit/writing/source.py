"""Fetch and check the images of some rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardkit.errors import BadImage, Fault
from shardkit.images import Recipe
from shardkit.images.common import Stored
from shardkit.storage import Store


def file_names(paths: list[bytes]) -> list[str]:
    """Turn paths as a manifest spells them into names in its root."""
    return b"\0".join(paths).decode().replace("\\", "/").split("\0") if paths else []


@dataclass(frozen=True)
class Source:
    root: Store
    witnesses: tuple[str, ...] = ()

    def images(self, paths: list[bytes], recipe: Recipe) -> Iterator[tuple[int, Stored | Fault]]:
        """Yield (position, image or fault) in any order. The read is the existence check."""
        apply = recipe.apply
        for at, data in self.root.read(file_names(paths), self.witnesses):
            try:
                yield at, apply(data) if isinstance(data, bytes) else data
            except BadImage as error:
                yield at, error.fault
