"""Each command's options. One that is not given stays out, so that the defaults live in the Python functions alone."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shardkit import __version__
from shardkit.errors import UsageError
from shardkit.formats import FORMATS
from shardkit.images import STORE_CHOICES
from shardkit.redaction import SECRET_NAME
from shardkit.runtime.display import safe_lines
from shardkit.schema import FIELD_TYPES
from shardkit.sources.options import DIALECTS, LABEL_TYPES, LABELS

_STORAGE_OPTION = "for fsspec, as in anon=true or s3.profile=work; may be repeated"
_KEEP_COLUMNS = f"as in writer,score:float, or all. The types are {', '.join(FIELD_TYPES)} (default: from all rows)"
_WHITE_LEVEL = "the value that is white in images of more than 8 bits, as in 4095 (default: from all of them)"


class _Once(argparse.Action):
    """Stores an option's value. argparse's own action would drop all but the last."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, option: str | None = None) -> None:
        if option and hasattr(namespace, self.dest):
            parser.error(f"{option} is given more than once, and takes one value")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _Once)

    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: {safe_lines(message)}\nSee '{self.prog} --help'.\n")


def storage_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE pairs. Dots in a key nest it, and a value that is JSON is taken as such."""
    found: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        *parents, leaf = key.split(".")
        level = found
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not equals or not isinstance(level, dict):
            raise UsageError("--storage-option takes KEY=VALUE, as in anon=true or s3.profile=work")
        level[leaf] = text
        if not SECRET_NAME.search(leaf) and "name" not in leaf:  # a password may well look like a number
            with suppress(ValueError):
                level[leaf] = json.loads({"True": "true", "False": "false"}.get(text, text))
    return found


def _add_parsing_options(group: Any) -> Any:
    add = partial(group.add_argument, action="append")
    add("--root", metavar="DIR_OR_URL", help="what relative paths start from (default: the manifest's folder)")
    add("--drop-prefix", metavar="PREFIX", help="take this folder, from another machine, off the paths")
    add("--dialect", metavar="NAME", help=f"one of {', '.join(DIALECTS)} (default: from evidence)")
    add("--path-column", metavar="NAME_OR_N", help="a heading or key, or a number from 1")
    add("--label-column", metavar="NAME_OR_N", help="or several with commas between, for floats or a 0 or 1 a class")
    add("--split-column", metavar="NAME_OR_N", help="the column that names each row's split (default: 'split')")
    add("--label-separator", metavar="TEXT", help="a label is characters with this between them, as in ' ' or '|'")
    add("--encoding", metavar="NAME", help="default: UTF-8, or as a byte order mark says")
    add("--labels", choices=(*LABELS, "auto"), help="what the labels are (default: from evidence, else text)")
    return add


def _add_split_options(add: Any) -> None:
    add("--only-split", metavar="NAME", help="take just this one of the splits that the data names")
    add("--ignore-splits", action="store_true", help="put all rows in one split, whatever the data names")


def _manifests(parser: argparse.ArgumentParser) -> Any:
    parser.add_argument("manifests", metavar="MANIFEST", nargs="+", help="a list of images and labels, or a folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress and no remarks")
    advice = "Give each once, or once for each manifest, with auto for the default."
    add = parser.add_argument_group("columns").add_argument
    add("--keep-columns", metavar="NAMES", help=_KEEP_COLUMNS)
    add("--allow-missing-columns", action="store_true", help="where a manifest lacks one, its values are missing")
    return _add_parsing_options(parser.add_argument_group("manifests", advice))


def _write(parser: argparse.ArgumentParser) -> None:
    add = _manifests(parser)
    add("--lexicon", metavar="FILE", help="the labels are line numbers in this file")
    parser.add_argument("out", metavar="OUT", help="the folder or URL of the dataset")
    add = parser.add_argument_group("labels").add_argument
    add("--strip-labels", action="store_true", help="remove spaces at the start and end of each")
    add("--charset", metavar="FILE", help="one character a line, which fixes the ids")
    add("--charset-encoding", metavar="NAME", help="of the charset or lexicon (default: UTF-8)")
    add("--first-id", type=int, choices=(0, 1), help="the number of the first line of the charset or lexicon")
    add("--extend-charset", action="store_true", help="give new ids to characters that the charset lacks")
    add("--mask-threshold", type=int, metavar="N", help="a mask's pixels from this level up are 1, and the rest 0")
    add("--mask-map", metavar="PAIRS", help="as in 0=0,255=1 or '#000000=0,#800000=1,*=255'")
    add("--relabel", metavar="FILE", help="a list of paths with new labels or columns, where the source is a dataset")
    add = parser.add_argument_group("shards").add_argument
    add("--format", choices=FORMATS, help="default: tfrecord")
    add("--shard-size", metavar="SIZE", help="samples (10000) or bytes (128MB, the default)")
    add("--split", metavar="NAME", action="append", help="once, or once for each list (default: as named, else train)")
    _add_split_options(add)
    add("--holdout", metavar="NAME=SHARE", action="append", help="as in val=2%%; a row's path decides its side")
    add("--holdout-by", metavar="COLUMN", help="rows with the same value in this column stay on one side")
    add("--seed", type=int, metavar="N", help="of the global shuffle (default: 0)")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the manifest's order")
    add("--resize", metavar="SIZE", help="height x width (32x100), or a height that keeps the aspect (32)")
    add("--channels", type=int, choices=(1, 3), help="store every image as grey or as RGB")
    add("--store", choices=STORE_CHOICES, help="default: original bytes")
    add("--white-level", type=float, metavar="N", help=_WHITE_LEVEL)
    add = parser.add_argument_group("the run").add_argument
    add("--max-bad", metavar="N", help="rejects tolerated, as rows (500) or a share (1%%)")
    add("--append", action="store_true", help="add the rows that are new, with the stored settings")
    add("--overwrite", action="store_true", help="replace the split; the old one opens until the new one is whole")
    add("--workers", type=int, metavar="N", help="processes (default: all usable cores)")
    add("--cluster", metavar="ADDRESS", help="run on this Dask scheduler's workers")


def _check(parser: argparse.ArgumentParser) -> None:
    _manifests(parser)
    add = parser.add_argument
    add("--list", dest="list_file", metavar="FILE", help="write every bad or repeated row to a new file")


def _dataset(parser: argparse.ArgumentParser, has_json: bool = True, split: str = "default: every split") -> Any:
    parser.add_argument("location", metavar="OUT", help="the folder or URL of the dataset")
    parser.add_argument("--split", metavar="NAME", help=split)
    if has_json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser.add_argument


def _verify(parser: argparse.ArgumentParser) -> None:
    add = _dataset(parser)
    add("--quiet", action="store_true", help="show no progress")


def _preview(parser: argparse.ArgumentParser) -> None:
    add = _dataset(parser, has_json=False)
    add("--output", "-o", metavar="FILE", help="default: NAME-preview.html in the current folder")
    add("--count", type=int, metavar="N", help="samples of each split (default: 60)")
    add("--seed", type=int, metavar="N", help="another one shows other samples")


def _doctor(parser: argparse.ArgumentParser) -> None:
    add = _dataset(parser, split="default: train")
    add("--step-ms", type=float, metavar="MS", help="your model's time for one batch, to learn whether it would wait")
    add("--batch-size", type=int, metavar="N", help="default: 256")
    add("--size", metavar="SIZE", help="height x width in a batch, or a height (default: the median image's)")
    add("--channels", type=int, choices=(1, 3))
    _add_parsing_options(parser.add_argument_group("with a manifest as OUT, to learn how fast it can be written"))


def _index(parser: argparse.ArgumentParser) -> None:
    add = _dataset(parser, split="for adopted shards (default: as their names say, else train)")
    add("--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("shards that others wrote").add_argument
    _add_split_options(add)
    add("--shards", metavar="PATTERN", help="which files, as in 'train-*' (default: by their extensions)")
    for name in "image", "label", "path":
        add(f"--{name}-key", metavar="KEY", help=f"the feature or tar extension with the {name} (default: a usual one)")
    add("--labels", choices=(*LABEL_TYPES, "none"), help="default: as the key says")
    add("--keep-columns", metavar="NAMES", help=f"further features, members or keys of .json members, {_KEEP_COLUMNS}")
    add("--white-level", type=float, metavar="N", help=_WHITE_LEVEL)
    add("--max-bad", metavar="N", help="bad samples tolerated, as a count (500) or a share (1%%)")
    add("--workers", type=int, metavar="N", help="processes (default: all usable cores)")


_COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], object]]] = {
    "write": ("check images and write them as shards; run it again to resume", _write),
    "check": ("find missing, empty and repeated images without reading any", _check),
    "info": ("describe a dataset: counts, sizes, widths, labels, alphabet and rejects", _dataset),
    "ls": ("print one JSON line per sample", partial(_dataset, has_json=False)),
    "verify": ("check every checksum and count", _verify),
    "preview": ("write a page of samples, extremes, histograms and rejects", _preview),
    "doctor": ("measure how fast this machine can feed a model, and what holds it back", _doctor),
    "index": ("write offsets for DALI and the tfrecord package; adopt shards that others wrote", _index),
}


def parse(argv: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(prog="shardkit", description="Turn lists of images and labels into TFRecord or WebDataset shards.")
    parser.add_argument("--version", action="version", version=f"shardkit {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (summary, add_options) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        add_options(command)
        command.add_argument("--storage-option", action="append", metavar="KEY=VALUE", help=_STORAGE_OPTION)
        command.set_defaults(command=name)
        if argv and argv[0] == name:  # only a command's own parser takes options between the manifests
            return vars(command.parse_intermixed_args(argv[1:]))
    return vars(parser.parse_args(argv))
