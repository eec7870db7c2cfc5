"""`shardkit.index`."""

from dataclasses import dataclass

from shardkit.dataset.index import Index, load_index, offsets_name, rejects_of
from shardkit.errors import DatasetError, UsageError
from shardkit.images.depth import WhiteLevel
from shardkit.runtime.display import counted
from shardkit.runtime.validation import Location, check_split, one_of, tolerated_rejects, whole_number
from shardkit.schema import FIELD_TYPES
from shardkit.storage import PRIVATE, StorageOptions, Store, connect, lease
from shardkit.tools.indexing.adoption import adopt, shards_to_adopt
from shardkit.tools.indexing.keys import SampleKeys
from shardkit.tools.indexing.offsets import write_offsets


@dataclass(frozen=True)
class Indexed:
    location: str
    splits: dict[str, int]
    rejected: int
    indexes: dict[str, str]  # each shard's, from the folder
    keys: dict[str, str | None] | None  # those that were used, if the shards were adopted

    def __str__(self) -> str:
        lines = []
        if self.keys:
            splits = ", ".join(f"{counted(count, 'sample')} as '{name}'" for name, count in self.splits.items())
            keys = ", ".join(f"{name}: {key!r}" for name, key in self.keys.items() if key)
            lines.append(f"Adopted {splits}, and changed no shard ({keys}).")
        if self.keys and self.rejected:
            lines.append(f"Left out {counted(self.rejected, 'bad sample')}, listed in {PRIVATE}/rejects-*.jsonl.")
        example = next(iter(self.indexes.values()))
        return "\n".join(
            [*lines, f"Wrote offsets for {counted(len(self.indexes), 'shard')}, as in {self.location}/{example}"]
        )


def _is_begun(store: Store) -> bool:
    """Say whether shardkit has begun to write shards there."""
    return any(name.startswith("work-") or name.endswith((".tar.npy", ".tfrecord.npy")) for name in store.list(PRIVATE))


def index(
    location: Location,
    *,
    image_key: str | None = None,
    label_key: str | None = None,
    path_key: str | None = None,
    labels: str | None = None,
    shards: str | None = None,
    split: str | None = None,
    max_bad: int | str | None = None,
    white_level: float | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> Indexed:
    """Write the offsets that DALI and the tfrecord package need. Adopt the shards first, if others wrote them."""
    one_of("--labels", labels, (None, *FIELD_TYPES, "none"))
    check_split("train" if split is None else split)
    tolerated_rejects(max_bad, 0)
    white = WhiteLevel.given(white_level)
    workers = None if workers is None else whole_number("--workers", workers, 1)
    store, keys = connect(location, storage_options), SampleKeys(image_key, label_key, path_key, labels)
    earlier = Index.load(store)
    is_ours = not earlier.is_adopted if earlier else _is_begun(store)
    splits = {} if is_ours else shards_to_adopt(store, shards, split, earlier)
    if is_ours and (keys != SampleKeys() or shards or split or white.is_given):
        raise UsageError(f"shardkit wrote {store}, and those options are for shards that others wrote")
    if not (is_ours or splits):
        wanted = f"file like {shards!r}" if shards else "TFRecord or tar files; --shards names others"
        raise DatasetError(f"{store} holds no {wanted}. Folders in it are not searched: index each of them.")
    if earlier and not is_ours and keys == SampleKeys():
        keys = SampleKeys(**earlier.runs[0].settings["keys"])
    with lease.hold(store):
        if is_ours:
            dataset = load_index(store)
            write_offsets(store, dataset)
        else:
            dataset = adopt(store, splits, keys, max_bad, white, workers, quiet)
            dataset.save(store)
    return Indexed(
        str(store),
        {name: own.count for name, own in dataset.splits.items()},
        rejects_of(dataset.runs).total(),
        {shard.name: offsets_name(shard.name) for own in dataset.splits.values() for shard in own.shards},
        None if is_ours else dataset.runs[0].settings["keys"],
    )
