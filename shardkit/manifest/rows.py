"""What every manifest reader yields."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shardkit.errors import Fault


def _is_text(text: str) -> bool:
    with suppress(UnicodeEncodeError):
        return b"\0" not in text.encode()
    return False


@dataclass
class Rows:
    """Neighbouring rows of a manifest, by column."""

    paths: list[str]
    labels: list[str]
    lines: Sequence[int]
    faults: dict[int, Fault] = field(default_factory=dict)  # by position
    keys: list[str] | None = None  # where the rows of a dataset are in its shards

    def __len__(self) -> int:
        return len(self.paths)

    def good_labels(self) -> list[str]:
        if not self.faults:
            return self.labels
        return [label for at, label in enumerate(self.labels) if at not in self.faults]

    def reject(self, at: int, fault: Fault) -> None:
        self.faults.setdefault(at, fault)

    def storable(self) -> "Rows":
        """Reject the rows with a NUL or half a surrogate pair, which JSON and file names can hold and text cannot."""
        for column, fault in (self.paths, Fault.BAD_ROW), (self.labels, Fault.BAD_LABEL):
            for at in () if _is_text("".join(column)) else range(len(column)):
                if not _is_text(column[at]):
                    column[at] = ascii(column[at])[1:-1]
                    self.reject(at, fault)
        return self

    def spread(self, several: dict[int, list[str]]) -> "Rows":
        """Return the rows with each of some of them repeated, once for each of its several paths."""
        pairs = [(at, path) for at, own in enumerate(self.paths) for path in several.get(at, [own])]
        return Rows(
            [path for _, path in pairs],
            [self.labels[at] for at, _ in pairs],
            [self.lines[at] for at, _ in pairs],
            {position: self.faults[at] for position, (at, _) in enumerate(pairs) if at in self.faults},
        )


@dataclass
class Listing:
    """A manifest whose dialect is settled. Its reader may add remarks until the blocks run out."""

    dialect: str
    description: str
    blocks: Iterator[Rows]
    labels: str | None = None  # their kind, where the dialect says it
    folder: str | None = None  # where the dialect keeps its images, beside the manifest
    remarks: list[str] = field(default_factory=list)
    unit: str = "line"  # what `Rows.lines` counts
