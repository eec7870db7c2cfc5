"""Tell what kind of label a manifest has, by its dialect, its heading and its first rows."""

import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_PATH
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.charsets import Charset
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream, boxes, headings
from shardkit.sources.readers.lines import HEAD_ROWS, most
from shardkit.sources.readers.mask_folders import names_mask
from shardkit.sources.roots import a_few
from shardkit.sources.separators import likely_separator

_IDS = re.compile(r"\[?[0-9]++[ ,]++[0-9][0-9 ,\]]*+")
_ROWS_A_CLASS = 10
Found = Callable[[list[str]], int]  # counts the paths that lead to a file


class Guess(NamedTuple):
    kind: str | None  # one of `LABELS`, or None for text that nothing spoke for
    reason: str


class FirstRows:
    """The first good rows of a manifest. `place` names the first label, for messages."""

    def __init__(self, place: str, stream: RowStream, good: Block, found: Found) -> None:
        self._place, self._stream, self._good, self._found = place, stream, good, found
        self._labels = list(filter(None, good.labels[:HEAD_ROWS]))

    def _are_char_ids(self, charset: Charset | None) -> bool:
        if not charset or not most(self._labels, _IDS.fullmatch):
            return False
        if set(self._labels[0]) <= set(charset.characters):
            raise ManifestError(
                f"{self._place}: the charset has these digits and separators, so the labels could be ids or text. "
                "Give --labels char-ids or --labels text."
            )
        return True

    def _refuse_separated(self) -> None:
        if separator := likely_separator(self._labels):
            raise ManifestError(
                f"{self._place}: the labels look like characters with {separator!r} between them. Give "
                f"--label-separator {shlex.quote(separator)} to join those, or --labels text to keep them as typed."
            )

    def _refuse_boxes(self) -> None:
        is_json = most(self._labels, lambda label: label.lstrip().startswith(("[{", '{"')))
        if is_json or boxes.are_boxes(self._good.paths[:HEAD_ROWS], self._good.labels[:HEAD_ROWS]):
            are_pages = boxes.repeat(self._good.paths[:HEAD_ROWS], self._good.labels[:HEAD_ROWS])
            raise ManifestError(
                f"{self._place}: the labels {'are JSON' if is_json else 'hold boxes'}, as in a detection file. "
                f"{boxes.NOT_CROPS}{'' if are_pages else ' To store them as typed, give --labels text.'}"
            )

    def _are_masks(self) -> bool:
        if not most(self._labels, lambda label: IMAGE_PATH.search(label.strip())):
            return False
        paths, labels = a_few(self._good.paths), [label.strip() for label in a_few(self._good.labels)]
        # Where the images are missing too, the root is what is wrong.
        if not self._found(labels) and self._found(paths):
            raise ManifestError(
                f"{self._place}: the labels look like masks, but those files are missing. "
                "If they really are the text in the images, give --labels text."
            )
        if not self._stream.label_heading and all(map(names_mask, paths)) and not any(map(names_mask, labels)):
            fix = "Give --path-column 2" if self._stream.column_options else "Swap the two on each line"
            raise ManifestError(
                f"{self._place}: this looks like the image, and {excerpt(paths[0])} before it like the mask. "
                f"{fix} if that is so, or give --labels mask if the image does come first."
            )
        return True

    def guess(self, parsing: Parsing, charset: Charset | None, needs_labels: bool) -> Guess:
        heading = self._stream.label_heading
        if self._stream.dialect in ("dataset", "class-folders", "mask-folders", "images"):
            return Guess(self._stream.label_kind, "going by the dialect")
        if parsing.label_separator:
            return Guess("text", "going by --label-separator")
        if self._are_char_ids(charset):
            return Guess("char-ids", "since they are numbers that the charset could not spell")
        is_stated = self._stream.label_kind or headings.TEXT.fullmatch(heading)
        if not is_stated:
            self._refuse_boxes()
            if self._are_masks():
                return Guess("mask", "since they name images")
            if headings.CLASS.fullmatch(heading) and not charset:
                return Guess("class", f"going by the heading {excerpt(heading)}")
        # Numbers that nothing shows to be text are refused once all rows are read, since they may be ids too.
        if needs_labels and (is_stated or not most(self._labels, _IDS.fullmatch)):
            self._refuse_separated()
        if self._stream.label_kind:
            return Guess(self._stream.label_kind, "going by the dialect")
        if headings.TEXT.fullmatch(heading):
            return Guess("text", f"going by the heading {excerpt(heading)}")
        if 0 < _ROWS_A_CLASS * len(set(self._labels)) <= len(self._labels) and not charset:
            return Guess(None, "by default, though the first rows have few of them; for classes, give --labels class")
        return Guess(None, "by default")
