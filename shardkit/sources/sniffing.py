"""Settle, from the options and the first rows, all that there is to choose about a manifest.

A reader guesses the dialect, and this file the root and the kind of label. Reading follows that, or refuses.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardkit.dataset.paths import file_names
from shardkit.errors import ManifestError, UsageError
from shardkit.names import IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.field import Field, field_type
from shardkit.sources.charsets import Charset
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import LABEL_SPELLINGS
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.columns import NOT_CROPS
from shardkit.sources.readers.folders import with_label_files
from shardkit.sources.readers.lines import HEAD_ROWS, most
from shardkit.sources.roots import a_few, count_present, root_advice
from shardkit.storage import Root

_IDS = re.compile(r"\[?[0-9]++[ ,]++[0-9][0-9 ,\]]*+")
Found = Callable[[list[str]], int]  # counts the paths that lead to a file


class LabelOptions(NamedTuple):
    """What the labels of all manifests of a run share."""

    charset: Charset | None = None
    stored: Field | None = None  # whose rules they must keep, such as a closed alphabet
    encoding: str = "utf-8"  # of a lexicon
    first_id: int | None = None
    refuses_possible_ids: bool = True


class Description(NamedTuple):
    """How a manifest is read."""

    manifest: Manifest
    dialect: str
    root: Root
    drop_prefix: str | None
    label_kind: str  # one of `LABELS`
    is_text_by_default: bool  # nothing spoke for it, so labels that all turn out to be numbers are refused
    first_label: str  # with its line, for messages
    remarks: tuple[str, ...]

    @property
    def field_type(self) -> type[Field]:
        return field_type(LABEL_SPELLINGS.get(self.label_kind, self.label_kind))

    def advice(self, missing: Sequence[str]) -> str:
        return root_advice(self.root.store, self.manifest.home, missing)


def _count_found(root: Root, paths: Sequence[str], drop_prefix: str | None) -> int:
    return sum(type(size) is int for _, size in root.stat(file_names(paths, drop_prefix)))


def _find_root(manifest: Manifest, folder: str | None, first: Block) -> tuple[Root, str | None, list[str]]:
    """Return the root, the prefix to drop and remarks, where the dialect or a leading slash leaves two ways."""
    root, drop_prefix, remarks = manifest.root, manifest.parsing.drop_prefix, list[str]()
    if manifest.dataset:
        return root, drop_prefix, remarks
    names = file_names(a_few(first.good().paths))
    if folder and manifest.parsing.root is None and not _count_found(root, names, drop_prefix):
        inner = manifest.home.sub(folder)
        if count_present(inner, names):
            root = Root(inner, manifest.storage_options)
            remarks.append(f"the images are in {inner}")
    are_absolute = names and all(name.startswith("/") for name in names)
    if are_absolute and str(root) != "/" and not drop_prefix and _count_found(root, names, "/"):
        if _count_found(root, names, None) and root.store.is_local:
            raise ManifestError(
                f"{manifest.name}: {excerpt(names[0])} exists both as it is and under {root}. "
                "Give --root / for the first, or --drop-prefix / for the second."
            )
        drop_prefix = "/"
        remarks.append(f"a leading slash is taken to mean {root}")
    return root, drop_prefix, remarks


def _guess_labels(place: str, stream: RowStream, good: Block, charset: Charset | None, found: Found) -> str | None:
    """Return the kind of label that the dialect or the first good rows show, if they show one."""
    labels = list(filter(None, good.labels[:HEAD_ROWS]))
    if charset and stream.dialect != "dataset" and most(labels, _IDS.fullmatch):
        if set(labels[0]) <= set(charset.characters):
            raise ManifestError(
                f"{place}: the charset has these digits and separators, so the labels could be ids or text. "
                "Give --labels char-ids or --labels text."
            )
        return "char-ids"
    if stream.label_kind:
        return stream.label_kind
    if most(labels, lambda label: label.lstrip().startswith(("[{", '{"'))):
        raise ManifestError(
            f"{place}: the labels are JSON, as in a detection file. {NOT_CROPS} "
            "To store that JSON as it is, give --labels text."
        )
    if most(labels, lambda label: IMAGE_NAME.search(label.strip())):
        # Where the images are missing too, the root is what is wrong.
        if not found([label.strip() for label in a_few(good.labels)]) and found(a_few(good.paths)):
            raise ManifestError(
                f"{place}: the labels look like masks, but those files are missing. "
                "If they really are the text in the images, give --labels text."
            )
        return "mask"
    return None


def sniff(manifest: Manifest, stream: RowStream, options: LabelOptions) -> tuple[Description, RowStream]:
    """Return the description, and the stream with the rows that were looked at put back."""
    parsing, blocks = manifest.parsing, filter(None, stream.blocks)
    if (first := next(blocks, None)) is None:
        raise ManifestError(f"{manifest.name} has no rows. It needs one for each image.")
    root, drop_prefix, remarks = _find_root(manifest, stream.folder, first)
    found = partial(_count_found, root, drop_prefix=drop_prefix)
    stream = stream._replace(blocks=chain([first], blocks))

    if stream.dialect == "paths" and parsing.labels != "none":
        labelled = with_label_files(stream.blocks, root, replace(parsing, drop_prefix=drop_prefix))
        first = next(labelled)
        if first.faults.all():
            hint = "" if found(a_few(first.paths)) else root_advice(root.store, manifest.home, first.paths)
            raise ManifestError(
                f"{manifest.name}, line {first.lines[0]}: {excerpt(first.paths[0])} has no label, on its line or in "
                f"a .gt.txt file beside it. {hint}To store images without labels, give --labels none."
            )
        stream = stream._replace(blocks=chain([first], labelled), label_kind="text")

    if parsing.labels == "lexicon" and parsing.lexicon is None:
        raise UsageError("--labels lexicon needs --lexicon FILE")
    if parsing.labels == "char-ids" and not options.charset:
        raise UsageError("--labels char-ids needs --charset FILE")
    good = first.good()
    at = next((at for at, label in enumerate(good.labels[:HEAD_ROWS]) if label), None)
    example = "" if at is None else f"{stream.unit} {good.lines[at]}: {excerpt(good.labels[at])}"
    kind = parsing.labels or (None if parsing.lexicon is None else "lexicon")
    kind = kind or _guess_labels(f"{manifest.name}, {example}", stream, good, options.charset, found)
    told, is_default = (f"read as {stream.description}", *remarks), kind is None
    return Description(manifest, stream.dialect, root, drop_prefix, kind or "text", is_default, example, told), stream
