"""What can go wrong: errors that end a call, and faults that cost one row."""

import errno
import sys
from enum import IntEnum
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from shardkit.redaction import redact_within

NEEDS_LESS_MEMORY = "The same command resumes; fewer --workers need less memory."


class ShardkitError(Exception):
    """Base of every error that shardkit raises on purpose. The message names the cause and the fix."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact_within(one) if isinstance(one, str) else one for one in arguments))


class UsageError(ShardkitError, ValueError):
    """An option has a value that makes no sense."""


class ManifestError(ShardkitError):
    """A manifest cannot be read, or could mean more than one thing."""


class TooManyRejects(ShardkitError):
    """More rows are bad than the run tolerates."""


class ImageTooLarge(ShardkitError):
    """An image within the limits does not fit in this machine's memory."""

    @classmethod
    def at(cls, place: str) -> ImageTooLarge:
        return cls(
            f"{place}: {Fault.OUT_OF_MEMORY.detail}. Scale it down, or give the command more memory or fewer "
            "--workers; then run it again."
        )


class UnclearDepth(ShardkitError):
    """The images of more than 8 bits are on no one scale."""

    @classmethod
    def at(cls, place: str, cause: str) -> UnclearDepth:
        return cls(
            f"{place}: {Fault.UNCLEAR_DEPTH.detail}: {cause}. Give --white-level, as in 4095 for 12 bits, 65535 for 16 "
            "or 1 for floats; values above it become white, and negative ones black. Images on different scales need "
            "a run each, with --append."
        )


class FatalRow(ShardkitError):
    """A task met a row with one of the `FATAL` faults. The driver, which can name the row, catches this."""

    def __init__(self, position: int, fault: Fault) -> None:
        super().__init__(position, fault)
        self.position, self.fault = position, fault


class OutputError(ShardkitError):
    """The output folder is occupied, locked or full."""

    @classmethod
    def of(cls, place: str, error: OSError) -> OutputError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space, and the same command resumes" if full else "Choose a folder that you can write to"
        return cls(f"cannot write to {place}: {error.strerror or error}. {fix}.")


class StorageError(ShardkitError):
    """A store gave no reliable answer, retries included."""


class WorkerError(ShardkitError):
    """A worker process died or could not be reached."""


class WorkerDied(WorkerError):
    """A worker process ended before it had answered."""

    def __str__(self) -> str:
        return f"a worker process died, perhaps killed for lack of memory. {NEEDS_LESS_MEMORY}"


class DatasetError(ShardkitError):
    """A dataset is absent, unfinished or damaged."""

    place: tuple[str, int | None, str]  # for damage: the file, the record, and what is wrong

    @classmethod
    def at(cls, file: str, record: int | None, problem: str) -> DatasetError:
        error = cls(
            f"{file}{'' if record is None else f', record {record}'}: {problem}. "
            "Restore it from a copy, or write the dataset to a new folder; if it was just overwritten, open it anew."
        )
        error.place = file, record, problem
        return error


class LabelError(ShardkitError, ValueError):
    """A label does not fit the alphabet."""


class TransformError(ShardkitError):
    """The caller's transform failed on a sample."""


class MissingExtra(ShardkitError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def load(cls, module: str, feature: str, extra: str) -> Any:
        """Import an optional module, or raise with the command that installs it."""
        if sys.modules.get(module) is None and find_spec(module) is None:
            raise cls(f"{feature} needs the '{extra}' extra. In a clone of shardkit, run: pip install '.[{extra}]'")
        return import_module(module)


class Fault(IntEnum):
    """Why one row is rejected. Its name in lower case is the `reason` in the reject list."""

    MISSING = 1, "no such file"
    FORBIDDEN = 2, "permission denied"
    NOT_A_FILE = 3, "a folder or a device, not a file"
    EMPTY = 4, "the file is empty"
    FILE_TOO_LARGE = 5, "the file is over the limit of 256 MB; scale it down"
    TOO_MANY_PIXELS = (
        6,
        "over the limit of 178 megapixels or 1,000,000 a side; scale it down, or give --resize if it is grey and "
        "has at most 200 megapixels",
    )
    NOT_AN_IMAGE = 7, "not an image in a known format"
    TRUNCATED = 8, "the image is cut short"
    DAMAGED = 9, "the image data is damaged"
    BAD_ROW = 10, "the line does not have the layout of the other rows"
    BAD_LABEL = 11, "the label is not of the kind that the other rows have"
    # Only `check` reports this one; `write` keeps such a row.
    REPEATED = 12, "an earlier row has the same path"
    FILTERED = 13, "left out on request"
    NO_LABEL = 14, "the image has no label"
    UNKNOWN_CHARACTER = 15, "the label has a character that the charset lacks; --extend-charset adds it"
    UNKNOWN_ID = 16, "the label has a number that names nothing in the charset or lexicon; is that the right file?"
    MASK_MISSING = 17, "the mask is missing or forbidden"
    MASK_UNREADABLE = 18, "the mask is no sound image"
    MASK_SIZE = 19, "the mask's size is not that of the upright image"
    MASK_NOT_INDEXED = (
        20,
        "the mask is lossy, in colour, or a 1-bit TIFF whose 0 is white, so give --mask-threshold or --mask-map to "
        "make classes",
    )
    MASK_VALUE = 21, "the mask has a value that --mask-map lacks or, without one, that is not from 0 to 255"
    OUT_OF_MEMORY = 22, "the image is too large for the memory at hand"
    UNCLEAR_DEPTH = 23, "the image has more than 8 bits, and it is unclear which value is white"
    REFUSED = 24, "the store refuses this one file for good, as for a bad request, a legal block or an archived object"
    BAD_NAME = 25, "the file's name is not UTF-8; rename it"
    # These two are no rejects, and neither is FILTERED: nothing is wrong with such a row.
    STORED = 26, "the dataset has this image with this label already"
    OTHER_SIDE = 27, "the same image is on another side of the holdout"

    BAD_VALUE = 28, "a value does not fit its type"
    COLUMN_FILE_MISSING = 29, "a further image is missing or forbidden"
    COLUMN_FILE_BAD = 30, "a further image is empty, damaged, too large or no image"

    detail: str

    def __new__(cls, number: int, detail: str = "") -> Fault:
        fault = int.__new__(cls, number)
        fault._value_, fault.detail = number, detail
        return fault

    @property
    def reason(self) -> str:
        return self.name.lower()


# These stop the run: the image is sound, and leaving it out would depend on the machine or on a guess.
FATAL = [Fault.OUT_OF_MEMORY, Fault.UNCLEAR_DEPTH]
# These show only once a sound image has been read, and compared with others.
COPIES = [Fault.STORED, Fault.OTHER_SIDE]


class BadImage(ShardkitError, ValueError):
    """Bytes that are no usable image."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return self.fault.detail
