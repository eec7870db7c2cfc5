"""What every manifest reader yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardkit.errors import Fault


@dataclass
class Rows:
    """Neighbouring rows of a manifest, by column."""

    paths: list[str]
    labels: list[str]
    lines: Sequence[int]
    faults: dict[int, Fault] = field(default_factory=dict)  # by position

    def __len__(self) -> int:
        return len(self.paths)

    def good_labels(self) -> list[str]:
        if not self.faults:
            return self.labels
        return [label for at, label in enumerate(self.labels) if at not in self.faults]
