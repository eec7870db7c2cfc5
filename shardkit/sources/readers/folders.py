"""Folders that need no list: images with `.gt.txt` files, a folder per class, and images beside their masks."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from posixpath import splitext

from shardkit.dataset.paths import file_names
from shardkit.errors import Fault, ManifestError
from shardkit.names import SPLIT_WORDS, split_words
from shardkit.runtime.arrays import lengths
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream, mask_folders
from shardkit.sources.readers.lines import MAX_LINE, decode_whole, most
from shardkit.sources.readers.mask_folders import LIST_THE_PAIRS, mask_pairs
from shardkit.sources.readers.walking import HIDDEN, IMAGE, ImageRows, is_dataset, walk
from shardkit.storage import Root, Store

LISTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.json")
_SAMPLE, _FEW_FOLDERS = 5000, 10
_IMAGES = re.compile(r"(?i)(?:jpeg)?images?/|imgs?/")
_LIST = re.compile(
    r"(?i)(?!readme|licen[cs]e|class|source|.*\.gt\.txt).*\.(?:txt|csv|tsv|jsonl?|lst|odgt|parquet|mdb)(?:\.gz)?"
)
_SHARD = re.compile(r"(?i).*\.(?:tar|tfrecords?|tfrec|records?)(?:-[0-9]+-of-[0-9]+)?(?:\.gz)?")
_GIVE_A_LIST = (
    "Give a list that has an image and its label on each line, or --labels none to store them without labels."
)


def lists_among(names: list[str]) -> list[str]:
    """Return the names or paths that could be a manifest."""
    files = ((name, name.rpartition("/")[2]) for name in names)
    return [name for name, file in files if _LIST.fullmatch(file) and not file.startswith(HIDDEN)]


def _label_file(image: str) -> str:
    return IMAGE.sub("", image).removesuffix(".bin").removesuffix(".nrm") + ".gt.txt"


def with_label_files(blocks: Iterable[Block], root: Root, parsing: Parsing) -> Iterator[Block]:
    """Give each image the one line of the `.gt.txt` file beside it."""
    known_good: list[str] = []
    for block in blocks:
        names = list(map(_label_file, file_names(block.paths, parsing.drop_prefix)))
        for at, data in root.read(names, tuple(known_good)):
            if isinstance(data, Fault):
                block.reject(at, Fault.NO_LABEL)
                continue
            known_good = known_good or [names[at]]
            label = decode_whole(data, names[at], parsing.encoding).rstrip("\r\n")
            if "\n" in label or len(data) > MAX_LINE:
                block.reject(at, Fault.BAD_LABEL)
            else:
                block.labels[at] = label
        yield block


def _text_files(store: Store, root: Root, parsing: Parsing, remarks: list[str]) -> Iterator[Block]:
    found = used = 0

    def counting() -> Iterator[str]:
        nonlocal found
        for path in walk(store):
            found += path.endswith(".gt.txt")
            yield path

    for block in with_label_files(ImageRows().blocks(counting()), root, parsing):
        used += len(set(map(_label_file, block.where(block.faults != Fault.NO_LABEL).paths)))
        yield block
    if found > used:
        remarks.append(f"{counted(found - used, '.gt.txt file')} with no image, and so not stored")


def _images(store: Store, remarks: list[str], has_classes: bool) -> Iterator[Block]:
    rows = ImageRows()
    for block in rows.blocks(walk(store)):
        if has_classes:
            block.labels[:] = [path.partition("/")[0] if "/" in path else "" for path in block.paths]
            if "" in block.labels:
                block.reject(lengths(block.labels) == 0, Fault.NO_LABEL)
        yield block
    remarks += rows.remarks()


def _refuse_imageless(store: Store, sample: list[str]) -> None:
    if shards := list(filter(_SHARD.fullmatch, sample)):
        raise ManifestError(
            f"{store} holds shards already, such as {excerpt(shards[0])}. "
            "Run `shardkit index` on their folder, which makes a dataset of them."
        )
    if lists := lists_among(sample):
        raise ManifestError(
            f"{store} holds no images. It holds {excerpt(lists[0])}, which may be the manifest to give."
        )
    raise ManifestError(f"{store} holds no images.")


def _other_labels(store: Store, images: list[str], files: list[str]) -> str:
    """Say where a folder keeps labels in a way that is not read, if it does."""
    if pair := mask_folders.mask_beside_image(images):
        return f"{excerpt(pair[1])} looks like the mask of {excerpt(pair[0])}. {LIST_THE_PAIRS}"
    beside = {splitext(path)[0]: path for path in files if not IMAGE.search(path)}
    if not most(images, lambda path: splitext(path)[0] in beside):
        return ""
    if ".tar" in str(store).rpartition("/")[2].lower():
        return "it is a WebDataset shard. Run `shardkit index` on its folder, which makes a dataset."
    example = next(beside[stem] for stem, _ in map(splitext, images) if stem in beside)
    return (
        f"each image has a file such as {excerpt(example)}, and only .gt.txt files are read as labels. {_GIVE_A_LIST}"
    )


def _doubt(store: Store, folders: list[str], images: list[str], lists: list[str]) -> str:
    """Say why a folder may not be one of classes."""
    if len(named_lists := list(filter(split_words, lists))) > 1:
        return f"it holds {', '.join(map(excerpt, named_lists[:4]))}, which may be the manifests to give together."
    if lists:
        return f"it holds {excerpt(lists[0])}, which may be the manifest to give."
    if len(folders) < 2:
        return f"it has no .gt.txt files, and fewer than two folders of images. {_GIVE_A_LIST}"
    if pair := mask_folders.pair_by_contents(store, folders):
        is_paired = mask_folders.have_same_names(store, *pair)
        fix = "If it does, give --dialect mask-folders." if is_paired else LIST_THE_PAIRS
        return f"{excerpt(pair[1])} seems to hold the masks of the images in {excerpt(pair[0])}. {fix}"
    if named := [name for name in folders if name[:-1].lower() in SPLIT_WORDS or _IMAGES.fullmatch(name)]:
        return f"{excerpt(named[0])} looks like no class, so you may mean that folder itself."
    deep = [path for path in images if path.count("/") > 1]
    return f"{excerpt(deep[0])} is more than one folder down." if deep else ""


def _refuse_unless_classes(store: Store, top: list[str], folders: list[str], sample: list[str]) -> None:
    problem = f"cannot tell where the labels of the folder {store} are"
    masks, pictures = (list(filter(test, folders)) for test in (mask_folders.names_mask, mask_folders.names_images))
    if masks and pictures and len(folders) == 2 and masks != pictures:
        raise ManifestError(f"{problem}: {excerpt(masks[0])} seems to hold masks. {LIST_THE_PAIRS}")
    images, lists = list(filter(IMAGE.search, sample)), lists_among(top + sample)
    if len(folders) == 1 and not lists and images and all(path.count("/") > 1 for path in images):
        raise ManifestError(f"{problem}: it holds only one folder. Give that in its place: {store.sub(folders[0])}")
    doubt = _doubt(store, folders, images, lists)
    # Other files for each image, such as boxes in XML, explain a doubt but raise none.
    if doubt or mask_folders.mask_beside_image(images):
        other_labels = _other_labels(store, images, sample)
        if other_labels:  # numbered folders are then the batches of a download
            may_be_classes = len(folders) > 1 and not all(name[:-1].isdigit() for name in folders)
        else:
            may_be_classes = len(folders) > 1 or any("/" in path for path in images)
        advice = " If each folder in it is a class, give --dialect class-folders." if may_be_classes else ""
        raise ManifestError(f"{problem}: {other_labels or doubt}{advice}")


def _pairs(store: Store, folders: list[str], parsing: Parsing) -> list[tuple[str, str]]:
    may_have_masks = parsing.dialect == "mask-folders" if parsing.dialect else parsing.labels in (None, "mask", "none")
    if not may_have_masks:
        return []
    if len(folders) < _FEW_FOLDERS and not mask_pairs(folders):  # Pascal VOC's Annotations/ holds no masks
        folders = [name for name in folders if not mask_folders.names_mask(name) or _has_images(store, name)]
    pairs = mask_pairs(folders)
    if pairs or (parsing.dialect != "mask-folders" and parsing.labels != "mask"):
        return pairs
    if pair := mask_folders.pair_by_contents(store, folders):
        return [pair]
    raise ManifestError(
        f"{store} has no folder of images beside one of masks, like images/ and masks/. {LIST_THE_PAIRS}"
    )


def _has_images(store: Store, folder: str) -> bool:
    return any(map(IMAGE.search, islice(walk(store, folder), _SAMPLE)))


def sniff(store: Store, top: list[str], root: Root, parsing: Parsing) -> RowStream:
    """`top` holds the names in the folder, other than those of images."""
    folders = [name for name in top if name[-1] == "/" and not name.startswith(HIDDEN)]
    # Each look costs a request, and only a few names or a name such as train/ can sway the choice.
    telling = [name for name in folders if len(folders) < _FEW_FOLDERS or split_words(name)]
    folders = [name for name in folders if name not in telling or not is_dataset(store, name)]
    sample = [] if parsing.dialect else list(islice(walk(store), _SAMPLE))
    remarks: list[str] = []
    if parsing.dialect == "gt-txt" or any(path.endswith(".gt.txt") for path in sample):
        blocks = _text_files(store, root, parsing, remarks)
        return RowStream("gt-txt", "images with .gt.txt files", blocks, "text", remarks=remarks, unit="file")
    pairs = _pairs(store, folders, parsing)
    if pairs and (parsing.labels != "none" or all(_has_images(store, masks) for _, masks in pairs)):
        return mask_folders.stream(store, pairs, folders)
    if not parsing.dialect and len(sample) < _SAMPLE and not any(map(IMAGE.search, sample)):
        _refuse_imageless(store, sample)
    if parsing.dialect == "images" or (not parsing.dialect and parsing.labels == "none"):
        blocks = _images(store, remarks, has_classes=False)
        return RowStream("images", "a folder of images", blocks, "none", remarks=remarks, unit="file")
    if not parsing.dialect:
        _refuse_unless_classes(store, top, folders, sample)
    blocks = _images(store, remarks, has_classes=True)
    return RowStream("class-folders", "a folder per class", blocks, "class", remarks=remarks, unit="file")
