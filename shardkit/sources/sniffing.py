"""Settle, from the options and the first rows, all that there is to choose about a manifest.

A reader guesses the dialect, and this file the root and the kind of label. Reading follows that, or refuses.
"""

import codecs
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import NamedTuple

from shardkit.dataset.paths import file_names
from shardkit.errors import ManifestError, UsageError
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.field import Field, field_type
from shardkit.schema.values import ValueField
from shardkit.sources.charsets import Charset
from shardkit.sources.label_kinds import FirstRows
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import FOLDER_DIALECTS, LABEL_SPELLINGS, Parsing
from shardkit.sources.readers import COLUMN_OPTIONS, RowStream
from shardkit.sources.readers.folders import with_label_files
from shardkit.sources.readers.lines import HEAD_ROWS
from shardkit.sources.roots import a_few, root_advice
from shardkit.storage import Root

_WITHOUT_LIST = (*FOLDER_DIALECTS, "lmdb")  # their paths are the names of their own files
_WITHOUT_TEXT = ("class-folders", "mask-folders", "images", "parquet")  # they decode no bytes
_KIND_NAMES = {"class": "classes", "mask": "masks", "none": "empty", "char-ids": "the ids of characters"}


class LabelOptions(NamedTuple):
    """What the labels of all manifests of a run share."""

    charset: Charset | None = None
    stored: Field | None = None  # whose rules they must keep, such as a closed alphabet
    encoding: str = "utf-8"  # of a lexicon
    first_id: int | None = None
    refuses_possible_ids: bool = True
    columns: Mapping[str, Field] = MappingProxyType({})  # those whose types are known from a dataset


class Description(NamedTuple):
    """How a manifest is read."""

    manifest: Manifest
    dialect: str
    root: Root
    drop_prefix: str | None
    label_kind: str  # one of `LABELS`
    is_text_by_default: bool  # nothing spoke for it, so labels that all turn out to be numbers are refused
    first_label: str  # with its line, for messages
    split_option: str  # as in `RowStream`
    remarks: tuple[str, ...]

    @property
    def field_type(self) -> type[Field]:
        return field_type(LABEL_SPELLINGS.get(self.label_kind, self.label_kind))

    def advice(self, missing: Sequence[str]) -> str:
        return root_advice(self.root.store, self.manifest.home, missing)


def _sizes(root: Root, paths: Sequence[str], drop_prefix: str | None) -> dict[int, int]:
    """Return the sizes of the files that are there, by their positions."""
    return {at: size for at, size in root.stat(file_names(paths, drop_prefix)) if type(size) is int}


def _count_found(root: Root, paths: Sequence[str], drop_prefix: str | None) -> int:
    return len(_sizes(root, paths, drop_prefix))


def _find_root(manifest: Manifest, stream: RowStream, first: Block) -> tuple[Root, str | None, list[str]]:
    """Return the root, the prefix to drop and remarks, where the dialect or a leading slash leaves two ways."""
    root, drop_prefix, remarks = manifest.root, manifest.parsing.drop_prefix, list[str]()
    if manifest.dataset:
        return root, drop_prefix, remarks
    names = file_names(a_few(first.good().paths))
    if stream.folder and manifest.parsing.root is None:
        inner = Root(manifest.home.sub(stream.folder), manifest.storage_options)
        beside, inside = (_sizes(one, names, drop_prefix) for one in (root, inner))
        if any(inside.get(at, size) != size for at, size in beside.items()):
            raise ManifestError(
                f"{manifest.name}: there are different images with its names in {root} and in {inner}. "
                f"Give --root {shlex.quote(str(inner))} or --root {shlex.quote(str(root))}."
            )
        root = inner if len(inside) > len(beside) else root
    are_absolute = names and all(name.startswith("/") for name in names)
    are_relative = not are_absolute and not any_has(names, "://")
    if are_absolute and str(root) != "/" and not drop_prefix and _count_found(root, names, "/"):
        if _count_found(root, names, None) and root.store.is_local:
            raise ManifestError(
                f"{manifest.name}: {excerpt(names[0])} exists both as it is and under {root}. "
                "Give --root / for the first, or --drop-prefix / for the second."
            )
        drop_prefix = "/"
        remarks.append(f"a leading slash is taken to mean {root}")
    elif manifest.parsing.root is None and are_relative and stream.dialect not in _WITHOUT_LIST:
        remarks.append(f"paths start from {root}")
    return root, drop_prefix, remarks


def _refuse_unused(manifest: Manifest, is_used: dict[str, bool], reading: str) -> None:
    """Refuse an option that was given, and would change nothing. A dataset's options are not checked here."""
    for option, used in is_used.items():
        if not used and not manifest.dataset and getattr(manifest.parsing, option) != getattr(Parsing, option):
            raise UsageError(
                f"--{option.replace('_', '-')} does not apply to {manifest.name}, {reading}. Leave it out or, "
                "with several manifests, give it once for each, with auto for this one."
            )


def _reader_uses(stream: RowStream, parsing: Parsing) -> dict[str, bool]:
    return {
        **{option: option in stream.column_options for option in COLUMN_OPTIONS},
        "dialect": parsing.dialect == stream.dialect,
        "root": stream.dialect != "lmdb",
        "drop_prefix": stream.dialect not in _WITHOUT_LIST,
        "encoding": stream.dialect not in _WITHOUT_TEXT or codecs.lookup(parsing.encoding).name == "utf-8",
    }


def _labels_use(kind: str) -> dict[str, bool]:
    own_type = field_type(LABEL_SPELLINGS.get(kind, kind))
    is_separated, is_text = kind == "text" or own_type.takes_several, not issubclass(own_type, ValueField)
    return {"lexicon": kind == "lexicon", "label_separator": is_separated, "strip_labels": is_text and kind != "none"}


def sniff(manifest: Manifest, stream: RowStream, options: LabelOptions) -> tuple[Description, RowStream]:
    """Return the description, and the stream with the rows that were looked at put back."""
    parsing, blocks = manifest.parsing, filter(None, stream.blocks)
    _refuse_unused(manifest, _reader_uses(stream, parsing), f"which is read as {stream.description}")
    if (first := next(blocks, None)) is None:
        raise ManifestError(f"{manifest.name} has no rows. It needs one for each image.")
    root, drop_prefix, remarks = _find_root(manifest, stream, first)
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
    kind, is_default = kind if stream.has_labels else "none", False
    if kind is None:
        rows = FirstRows(f"{manifest.name}, {example}", stream, good, found)
        guess = rows.guess(parsing, options.charset, needs_labels=options.refuses_possible_ids)
        kind, is_default = guess.kind or "text", guess.kind is None
        if not manifest.dataset:
            remarks.append(f"the labels are taken as {_KIND_NAMES.get(kind, kind)}, {guess.reason}")
    _refuse_unused(manifest, _labels_use(kind), f"whose labels are read as with --labels {kind}")
    if options.charset and not manifest.dataset and LABEL_SPELLINGS.get(kind, kind) != "text":
        as_text = "" if kind == "mask" or parsing.labels else ", or give --labels text if the images show those names"
        labels = _KIND_NAMES.get(LABEL_SPELLINGS.get(kind, kind), kind)
        raise UsageError(
            f"--charset is for text, and {manifest.name} is labelled with {labels}. Leave it out{as_text}."
        )
    told = (f"read as {stream.description}", *remarks)
    description = Description(
        manifest, stream.dialect, root, drop_prefix, kind, is_default, example, stream.split_option, told
    )
    return description, stream
