"""From the locations that a user gives to manifests: a folder that holds `train/` and `val/` is one for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from shardkit.errors import ManifestError, UsageError
from shardkit.names import IMAGE_NAME, is_training_name, split_named
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import FOLDER_DIALECTS, Parsing
from shardkit.sources.readers.folders import lists_among
from shardkit.sources.readers.mask_folders import mask_pairs
from shardkit.sources.readers.walking import HIDDEN, walk
from shardkit.sources.splits import Part, SplitChoice, distinct, looks_held_out, named_by_paths, no_such_split
from shardkit.storage import Location, StorageOptions, Store

_SAMPLE = 5000


def _first_files(home: Store, folder: str) -> list[str]:
    return list(islice(walk(home, folder), _SAMPLE))


def _holds_samples(home: Store, folder: str) -> bool:
    files = _first_files(home, folder)
    if split_named(folder):
        return bool(files)
    return any(IMAGE_NAME.search(name) or name.endswith(".mdb") for name in files)


def _own_list(home: Store, folder: str) -> str:
    """Return the name of a folder's one list, as in train/labels.csv, unless it has folders that may be classes."""
    names = [name for name in home.scan(folder) if not IMAGE_NAME.search(name)]
    lists = lists_among(names)
    return lists[0] if len(lists) == 1 and sum(name.endswith("/") for name in names) < 2 else ""


def _split_folders(manifest: Manifest) -> list[str]:
    """Return the folders that are a manifest each, or their lists. There are none if the whole reads as one."""
    home, dialect = manifest.home, manifest.parsing.dialect
    inside = [name for name in manifest.top if name.endswith("/") and not name.startswith(HIDDEN)]
    if manifest.has_loose_images or not any(map(split_named, inside)) or mask_pairs(manifest.top):
        return []
    inside = [name for name in inside if _holds_samples(home, name)]
    named = list(filter(split_named, inside))
    files = [name for folder in named for name in _first_files(home, folder)]
    if not named or any(name.endswith(".gt.txt") for name in files):  # their paths will say the splits
        return []
    lists = {folder: "" if dialect in FOLDER_DIALECTS else _own_list(home, folder) for folder in inside}
    are_flat = any(IMAGE_NAME.search(name) and name.count("/") == 1 for name in files)
    if are_flat and not any(lists.values()) and (dialect == "class-folders" or 2 * len(named) <= len(inside)):
        return []  # they may be classes, such as "train" and "test_tube"
    return [folder + lists[folder] for folder in inside]


def _parts_of(manifest: Manifest) -> list[str]:
    """Return the names in a folder that stand for its splits."""
    if not manifest.is_walked:
        return []
    lists = lists_among([name for name in manifest.top if not name.endswith("/")])
    if lists and manifest.parsing.dialect not in FOLDER_DIALECTS:
        named = list(map(split_named, lists))
        return lists if all(named) and len(distinct(named)) > 1 else []
    return _split_folders(manifest)


def _refuse_unused(manifests: list[Manifest]) -> None:
    """An option for lists that is given only for datasets would do nothing."""
    unset = Parsing()
    for name in "root", "drop_prefix", "dialect", "path_column", "label_column", "split_column", "encoding":
        takers = [one for one in manifests if getattr(one.parsing, name) != getattr(unset, name)]
        if takers and all(one.dataset for one in takers):
            raise UsageError(
                f"{takers[0].name} is a dataset, whose images are in its shards, so --{name.replace('_', '-')} "
                "would do nothing. Leave it out."
            )


def _refuse_misnamed_datasets(manifests: list[Manifest]) -> None:
    """A test set that was written from a single list has the split 'train', and only its folder's name tells."""
    for one, split in zip(manifests, named_by_paths([one.given_name for one in manifests]), strict=True):
        has_only_train = one.dataset and list(one.dataset.index.splits) == ["train"]
        if has_only_train and split and looks_held_out(one.given_name) and one.splits == SplitChoice():
            raise ManifestError(
                f"{one.name} is named for the split '{split}', but its samples are in 'train'. "
                "Give --split once for each source, or --ignore-splits to put all samples in one split."
            )


def find_manifests(
    inputs: list[tuple[Location, Parsing]], choices: list[SplitChoice], options: StorageOptions, relabels: bool = False
) -> list[Manifest]:
    """Return the manifests, each with the split that its name stands for. With `relabels`, any option has a use."""
    given = [Manifest(*pair, options, choice) for pair, choice in zip(inputs, choices, strict=True)]
    if not relabels:
        _refuse_unused(given)
    if len(given) > 1:
        lists = [one for one in given if not one.dataset]
        for manifest, split in zip(lists, named_by_paths([one.given_name for one in lists]), strict=True):
            manifest.named_split = split
        _refuse_misnamed_datasets(given)
    found = []
    for manifest in given:
        names = _parts_of(manifest)
        for name in names:
            part = Manifest(manifest.home.sub(name).url, manifest.parsing, options, manifest.splits)
            part.is_part, part.named_split = True, split_named(name.partition("/")[0])
            part.given_folder = manifest.given_folder
            found.append(part)
        if not names:
            found.append(manifest)
    only = choices[0].only
    # The other folders are not read, since a test set may well have no labels.
    wanted = [one for one in found if not (only and one.is_part and one.named_split != only)]
    wanted = wanted or [one for one in found if not one.is_walked]  # a column of theirs may name it
    if only and not wanted:
        raise no_such_split(only, [Part(one.name, one.named_split) for one in found])
    return wanted


@contextmanager
def naming_the_other_splits(manifest: Manifest, manifests: list[Manifest]) -> Iterator[None]:
    """Where one of a folder's splits cannot be read, as when a test set has no labels, say how to do without it."""
    try:
        yield
    except ManifestError as error:
        others = [one.named_split for one in manifests if one.is_part and one.named_split != manifest.named_split]
        if not manifest.is_part or not (named := distinct(others)):
            raise
        wanted = next(filter(is_training_name, named), named[0])
        raise ManifestError(
            f"{error}\nTo write some of the folder's splits, give their folders or lists in its place. "
            f"To write one alone, give --only-split {wanted}."
        ) from None
