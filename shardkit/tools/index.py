"""`shardkit index`: write offsets for other tools, and adopt shards that others wrote, which stay as they are."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

from shardkit.dataset.index import Index, Reject, Run, Shard, Split, load_index, offsets_name, rejects_of, write_rejects
from shardkit.dataset.shards import ShardReader
from shardkit.errors import DatasetError, TooManyRejects, UsageError
from shardkit.formats.foreign import ForeignRecord, offsets_file, offsets_line
from shardkit.formats.webdataset import HEADER_BYTES, KEY_DIGITS, json_member, member_offsets, with_members
from shardkit.images.depth import WhiteLevel, common_level
from shardkit.names import split_named
from shardkit.runtime.arrays import lengths
from shardkit.runtime.display import counted, excerpt
from shardkit.runtime.progress import ProgressBar
from shardkit.runtime.validation import one_of, tolerated_rejects, whole_number
from shardkit.runtime.workers import Pool
from shardkit.schema.block import PackedTexts
from shardkit.schema.field import FileField, LabelStats, Schema, settled
from shardkit.schema.sidecar import Sidecar, SidecarWriter
from shardkit.sources.kept_columns import KeepColumns, KeptColumns
from shardkit.sources.options import LABEL_TYPES
from shardkit.sources.splits import Part, SplitChoice, destinations
from shardkit.storage import PRIVATE, Location, StorageOptions, Store, connect, lease
from shardkit.tools.foreign_columns import foreign_columns
from shardkit.tools.scan import SampleKeys, Scan, scan

_SHARD = re.compile(r"(?i)[^.].*(?:\.(?:tar|tgz|tfrec(?:ords?)?|records?)|-[0-9]+-of-[0-9]+)(?:\.gz)?")
_BYTES_A_SECOND = 20_000_000


def _tar_records(schema: Schema, image_extension: str, sidecar: Sidecar) -> Iterator[ForeignRecord]:
    """Work out the members of a tar that shardkit wrote."""
    block = sidecar.block(schema)
    # Raw pixels have a header of their own before the image's offset.
    sizes = {image_extension: sidecar["image_offset"].astype(int) + sidecar["image_length"] - HEADER_BYTES}
    for field in with_members(schema):
        if isinstance(field, FileField):
            sizes[field.extension] = sidecar[f"{field.file}_length"].astype(int)
        else:
            extension, contents = field.member(block)
            sizes[extension] = lengths(contents)
    sizes |= {extension: lengths(contents) for extension, contents in json_member(block, schema).items()}
    members = []
    for offsets, size in zip(member_offsets(list(sizes.values())), sizes.values(), strict=True):
        starts = sidecar["offset"].astype(int) + offsets
        members.append(map(slice, starts.tolist(), (starts + size).tolist(), strict=True))
    for row, *places in zip(sidecar["row"].tolist(), *members, strict=True):
        fields = {extension: [place] for extension, place in zip(sizes, places, strict=True)}
        yield ForeignRecord(0, 0, fields, f"{row:0{KEY_DIGITS}d}")


def _write_offsets(store: Store, index: Index) -> None:
    """Write the offsets of the shards that shardkit wrote, from their sidecars alone."""
    for name, split in index.splits.items():
        shards = ShardReader.of(store, index, name)
        shards.confirm_present()
        for shard, sidecar in zip(split.shards, shards.sidecars(), strict=True):
            if split.format == "webdataset":
                records = _tar_records(index.schema, split.image_extension, sidecar)
            else:
                places = zip(sidecar["offset"].tolist(), sidecar["length"].tolist(), strict=True)
                records = (ForeignRecord(start, start + size, {}) for start, size in places)
            store.put(offsets_name(shard.name), offsets_file(split.format, list(map(offsets_line, records))))


def _scans(store: Store, names: list[str], keys: SampleKeys, kept: KeptColumns, workers: int | None) -> Iterator[Scan]:
    """Yield the scans in the order of the names."""
    early: dict[int, Scan | None] = {}
    turn = 0
    with Pool(workers, None, [store]) as pool:
        size = sum(size for _, size in store.stat(names) if type(size) is int)
        pool.start_if_worthwhile(size / _BYTES_A_SECOND if len(names) > 1 else 0)
        columns = foreign_columns(pool, store, names, keys, kept)
        for at, found in pool.run((at, partial(scan, store, name, keys, columns)) for at, name in enumerate(names)):
            early[at] = found
            while turn in early:
                if ready := early.pop(turn):
                    yield ready
                turn += 1


class _Adoption:
    def __init__(self, store: Store, first: Scan) -> None:
        self._store, self._first, self._rows = store, first, 0
        self._schema = first.schema
        self._stats = {field.name: LabelStats(str(store), type(field)) for field in first.schema.fields}
        self._shards: dict[str, list[Shard]] = {}
        self._rejects: dict[str, list[Reject]] = {}
        self._deep: dict[float, str] = {}

    def add(self, found: Scan, split: str) -> None:
        store, shard = self._store, found.shard
        if (found.format, found.keys.labels) != (self._first.format, self._first.keys.labels):
            raise DatasetError(
                f"{store.locate(shard.name)} differs from {self._first.shard.name} in its format or its kind of label. "
                "Give --shards to choose among them."
            )
        self._deep = found.deep | self._deep
        rejects, sidecar, count = self._rejects.setdefault(split, []), SidecarWriter(store, self._schema), 0
        for block in found.blocks:
            block.numbers["row"] = self._rows + block.lines
            for at, fault in block.rejected():
                line, row = int(block.lines[at]), int(block.numbers["row"][at])
                detail = found.details.get(line, fault.detail)
                rejects.append(Reject(store.locate(shard.name), line, row, block.paths[at], fault.reason, detail))
            if good := block.good():
                sidecar.extend(good.numbers, {name: PackedTexts.of(good.encoded(name)) for name in good.cells})
                for field in self._schema.fields:
                    self._stats[field.name].values |= field.needing_ids(good.cells[field.name])
                count += len(good)
        for name, stats in found.stats.items():
            self._stats[name].separators |= stats.separators
        self._rows += sum(map(len, found.blocks))
        store.put(offsets_name(shard.name), found.offsets)
        if count:
            saved = sidecar.save(shard.sidecar)
            shard = replace(shard, count=count, sidecar_size=saved.size, sidecar_crc32c=saved.crc32c)
            self._shards.setdefault(split, []).append(shard)

    def _run(self, split: str, bad: list[Reject], white_level: float | None) -> Run:
        shards = self._shards.get(split, [])
        written, listed = (
            sum(shard.count for shard in shards),
            Index(self._schema).list_name("rejects", split) if bad else None,
        )
        if listed:
            with self._store.create(f"{PRIVATE}/{listed}") as file:
                write_rejects(file, bad)
        settings: dict[str, Any] = {"format": self._first.format, "size": None, "channels": None, "store": "original"}
        if white_level:
            settings["white_level"] = white_level
        return Run(
            fingerprint=hashlib.sha256(repr(shards).encode()).hexdigest(),
            split=split,
            settings=settings | {"keys": asdict(self._first.keys)},
            manifests=[],
            roots=[[0, str(self._store), None]],
            first_row=0,
            end_row=self._rows,
            rows=written + len(bad),
            written=written,
            filtered=0,
            rejects=dict(Counter(reject.reason for reject in bad)),
            rejects_file=listed,
        )

    def finish(self, earlier: Index | None, max_bad: int | str | None, white: WhiteLevel) -> Index:
        """Write the lists of rejects, and return the index. Ids that an earlier adoption gave stay."""
        bad = [reject for own in self._rejects.values() for reject in own]
        if len(bad) > min(tolerated_rejects(max_bad, self._rows), self._rows - 1):
            raise TooManyRejects(
                f"{len(bad):,} of {self._rows:,} samples are bad, such as this one:\n  {bad[0]}\n"
                "Check --image-key and --label-key, give --labels none, or allow more with --max-bad."
            )
        fields, before = [], {field.name: field for field in earlier.schema.fields} if earlier else {}
        for field in self._schema.fields:
            stats, stored = [self._stats[field.name]], before.get(field.name)
            empty = field.for_labels(stats, None)
            start = stored if stored and stored.description == empty.description else empty
            fields.append(replace(settled(start, stats), column=field.column))
        # The one level at which the loaders read the deep images, if there are any.
        level = white.value if white.is_given else common_level(self._deep, earlier.white_level if earlier else None)
        return Index(
            Schema(fields),
            {name: Split(self._first.format, "", shards) for name, shards in self._shards.items()},
            [self._run(split, own, level) for split, own in self._rejects.items()],
        )


def _shards_to_adopt(store: Store, pattern: str | None, choice: SplitChoice, earlier: Index | None) -> dict[str, str]:
    """Return the split of each shard to adopt. Those that were adopted earlier stay, if they are still there."""
    names = {name for name in store.scan() if name[-1] != "/" and name[0] != "."}
    known = {shard.name: own for own in earlier.splits for shard in earlier.shards(own)} if earlier else {}
    chosen = sorted(name for name in names if (fnmatch(name, pattern) if pattern else _SHARD.fullmatch(name)))
    if choice == SplitChoice():
        chosen = [name for name in chosen if name not in known]
    parts = [Part(f"the shard {excerpt(name)}", split_named(name)) for name in chosen]
    decided = destinations(parts, choice, "Adopt it first, with --shards and --split.") if parts else []
    found = known | {name: split for name, split in zip(chosen, decided, strict=True) if split}
    return {name: found[name] for name in sorted(names & found.keys())}


def _adopt(
    store: Store, splits: dict[str, str], keys: SampleKeys, kept: KeptColumns, workers: int | None, quiet: bool
) -> _Adoption:
    """Scan the shards, and write their sidecars and offsets."""
    adoption = None
    with ProgressBar("Checking the shards", quiet) as bar:
        for found in _scans(store, list(splits), keys, kept, workers):
            adoption = adoption or _Adoption(store, found)
            adoption.add(found, splits[found.shard.name])
            bar.update(sum(map(len, found.blocks)))
    if adoption is None:
        raise DatasetError(f"the shards in {store} hold no samples")
    return adoption


@dataclass(frozen=True)
class Indexed:
    location: str
    splits: dict[str, int]
    rejected: int
    indexes: dict[str, str]  # each shard's, from the folder
    keys: dict[str, str | None] | None  # those that were used, if the shards were adopted
    columns: dict[str, str]  # the type of each

    def __str__(self) -> str:
        lines = []
        if self.keys:
            splits = ", ".join(f"{counted(count, 'sample')} as '{name}'" for name, count in self.splits.items())
            keys = ", ".join(f"{name}: {key!r}" for name, key in self.keys.items() if key)
            lines.append(f"Adopted {splits}, and changed no shard ({keys}).")
        if self.keys and self.columns:
            lines.append(f"Columns: {', '.join(f'{name} ({kind})' for name, kind in self.columns.items())}.")
        if self.keys and self.rejected:
            lines.append(f"Left out {counted(self.rejected, 'bad sample')}, listed in {PRIVATE}/rejects-*.jsonl.")
        example = next(iter(self.indexes.values()))
        lines.append(f"Wrote offsets for {counted(len(self.indexes), 'shard')}, as in {self.location}/{example}")
        return "\n".join(lines)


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
    keep_columns: KeepColumns = None,
    shards: str | None = None,
    split: str | None = None,
    only_split: str | None = None,
    ignore_splits: bool = False,
    max_bad: int | str | None = None,
    white_level: float | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> Indexed:
    """Write the offsets that DALI and the tfrecord package need. Adopt the shards first, if others wrote them."""
    one_of("--labels", labels, (None, *LABEL_TYPES, "none"))
    kept = KeptColumns.parse(keep_columns)
    choice = SplitChoice(split, only_split, ignore_splits).checked()
    tolerated_rejects(max_bad, 0)
    white = WhiteLevel.given(white_level)
    workers = None if workers is None else whole_number("--workers", workers, 1)
    store, keys = connect(location, storage_options), SampleKeys(image_key, label_key, path_key, labels)
    earlier = Index.load(store)
    is_ours = not earlier.is_adopted if earlier else _is_begun(store)
    splits = {} if is_ours else _shards_to_adopt(store, shards, choice, earlier)
    if is_ours and (keys != SampleKeys() or shards or choice != SplitChoice() or white.is_given or kept.is_given):
        raise UsageError(f"shardkit wrote {store}, and those options are for shards that others wrote")
    if not (is_ours or splits):
        wanted = f"file like {shards!r}" if shards else "TFRecord or tar files; --shards names others"
        raise DatasetError(f"{store} holds no {wanted}. Folders in it are not searched: index each of them.")
    if earlier and not is_ours and keys == SampleKeys():
        keys = SampleKeys(**earlier.runs[0].settings["keys"])
    if earlier and not kept.is_given:
        kept = KeptColumns(earlier.schema.column_types)
    with lease.hold(store):
        if is_ours:
            dataset = load_index(store)
            _write_offsets(store, dataset)
        else:
            dataset = _adopt(store, splits, keys, kept, workers, quiet).finish(Index.load(store), max_bad, white)
            dataset.save(store)
    return Indexed(
        str(store),
        {name: own.count for name, own in dataset.splits.items()},
        rejects_of(dataset.runs).total(),
        {shard.name: offsets_name(shard.name) for own in dataset.splits.values() for shard in own.shards},
        None if is_ours else dataset.runs[0].settings["keys"],
        dataset.schema.column_types,
    )
