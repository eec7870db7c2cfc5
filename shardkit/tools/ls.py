"""`shardkit ls`: every sample's facts, from the sidecars alone."""

from collections.abc import Iterator

from shardkit.dataset.index import chosen_splits, load_index
from shardkit.dataset.shards import ShardReader
from shardkit.images.common import FORMAT_NAMES
from shardkit.runtime.display import json_line, json_string, printable
from shardkit.runtime.validation import Location
from shardkit.storage import StorageOptions, connect


def listing(location: Location, split: str | None = None, storage_options: StorageOptions = None) -> Iterator[str]:
    """Yield a line of JSON for each sample of a split, or of all splits, in stored order."""
    store = connect(location, storage_options)
    index = load_index(store)
    label = index.schema.label
    for name in chosen_splits(store, index, split):
        shards = ShardReader.of(store, index, name)
        for number, sidecar in enumerate(shards.sidecars()):
            paths = map(json_string, sidecar.cells("path").tolist())
            labels = map(label.to_json, sidecar.cells(label.name).tolist())
            place = json_line({"split": name, "shard": shards.shards[number].name})[1:-1]
            facts = (sidecar[column].tolist() for column in ("row", "height", "width", "format", "image_length"))
            rows = enumerate(zip(paths, labels, *facts, strict=True), int(shards.starts[number]))
            for at, (path, keys, row, height, width, image_format, size) in rows:
                line = (
                    f'{{"row": {row}, "path": {path}, {keys}, "height": {height}, "width": {width}, '
                    f'"format": "{FORMAT_NAMES[image_format]}", "bytes": {size}, "index": {at}, {place}}}'
                )
                yield printable(line) + "\n"
