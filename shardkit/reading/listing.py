"""`shardkit ls`: every sample's facts, from the sidecars alone."""

from collections.abc import Iterator

from shardkit.catalog import choose_split, load_index
from shardkit.images.common import FORMAT_NAMES
from shardkit.reading.labels import Labelling
from shardkit.shards import ShardSet
from shardkit.sidecar import strings
from shardkit.storage import Location, Options, connect
from shardkit.text import json_line, json_string, printable


def listing(location: Location, split: str | None = None, storage_options: Options = None) -> Iterator[str]:
    """Yield a line of JSON for each sample of a split, or of all splits, in stored order."""
    store = connect(location, storage_options)
    index = load_index(store)
    labelling = Labelling.of(index)
    for name in [choose_split(store, index, split)] if split else index.splits:
        shards = ShardSet(store, index.splits[name].shards, index.labels)
        for number, columns in enumerate(shards.sidecars()):
            labels = strings(columns, "label")
            targets: Iterator[str]
            if index.labels != "class":
                targets = map(json_string, labels)
            else:
                targets = (f'{labelling.class_id(text)}, "class": {json_string(text)}' for text in labels)
            paths = map(json_string, strings(columns, "path"))
            place = json_line({"split": name, "shard": shards.shards[number].name})[1:-1]
            facts = (columns[column].tolist() for column in ("row", "height", "width", "format", "image_length"))
            rows = zip(paths, targets, *facts, strict=True)
            for at, (path, label, row, height, width, form, size) in enumerate(rows, int(shards.starts[number])):
                line = (
                    f'{{"row": {row}, "path": {path}, "label": {label}, "height": {height}, "width": {width}, '
                    f'"format": "{FORMAT_NAMES[form]}", "bytes": {size}, "index": {at}, {place}}}'
                )
                yield printable(line) + "\n"
