"""The samples that a loader uses, in memory: about 46 bytes each, and their labels."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardkit.arrays import Array, bounds, take_spans
from shardkit.errors import LabelError, UsageError
from shardkit.reading import labels
from shardkit.reading.labels import UNKNOWN, Labelling
from shardkit.reading.options import Options
from shardkit.shards import ShardSet, fill_entries
from shardkit.sidecar import Columns, characters, strings
from shardkit.text import counted, excerpt

logger = logging.getLogger("shardkit")


@dataclass(frozen=True)
class Member:
    """A split, as a part of what a loader reads."""

    shards: ShardSet
    labelling: Labelling
    stored_alphabet: list[str]
    fingerprint: str
    split: str
    white_level: float | None

    def path(self, shard: int, record: int) -> str:
        [columns] = self.shards.sidecars([shard])
        start, stop = bounds(columns["path_length"])[record : record + 2]
        return bytes(columns["paths"][start:stop]).decode()


class Table:
    """All members' samples, member after member, less those that the options leave out."""

    def __init__(self, members: list[Member], options: Options, widths: Callable[[Columns], Array]) -> None:
        self._options, self._widths = options, widths
        self.left_out: Counter[str] = Counter()
        self.stripped: Counter[str] = Counter()
        entries = np.empty(sum(len(member.shards) for member in members), members[0].shards.entry)
        self.ranges: dict[str, set[int]] = {"height": set(), "width": set(), "channels": set()}
        """The least and the greatest of each column."""
        held, pieces, self.counts = 0, [], []
        label_starts, label_bytes = np.empty(len(entries), np.int64), 0
        for member in members:
            member.shards.confirm_present()
            first = held
            for shard, columns in enumerate(member.shards.sidecars()):
                own = slice(held, held + len(columns["row"]))
                fill_entries(entries[own], shard, columns)
                label_starts[own] = label_bytes + bounds(columns["label_length"])[:-1]
                pieces.append(columns["labels"].tobytes())
                label_bytes += len(pieces[-1])
                if (kept := self._kept(member, shard, columns)) is not None:
                    for column in entries, label_starts:
                        column[held : held + len(kept)] = column[own][kept]
                held += len(columns["row"]) if kept is None else len(kept)
                for name, seen in self.ranges.items():
                    values = columns[name] if kept is None else columns[name][kept]
                    seen.update((int(values.min()), int(values.max())) if len(values) else ())
            self.counts.append(held - first)
            if held == first:
                raise UsageError(f"no sample of {member.shards.store} is left: {self._summary()}")
        self.entries, self._label_starts, self._labels = entries[:held], label_starts[:held], b"".join(pieces)
        if +self.left_out or self.stripped:
            logger.warning("shardkit: %s", self._summary())
        self.left_out = +self.left_out

    def _summary(self) -> str:
        reasons = {"unknown": "with unknown characters", "too_long": "with too long a label"}
        parts = [f"left out {counted(count, 'sample')} {reasons[why]}" for why, count in (+self.left_out).items()]
        if self.stripped:
            commonest = "".join(character for character, _ in self.stripped.most_common(10))
            parts.append(f"stripped {counted(self.stripped.total(), 'unknown character')}, mostly {commonest!r}")
        return "; ".join(parts)

    def _kept(self, member: Member, shard: int, columns: Columns) -> Array | None:
        """Return the records of a shard that are in use, or None for all of them."""
        labelling, options = member.labelling, self._options
        if labelling.alphabet is None:
            return None
        is_covered = UNKNOWN not in labelling.spell(member.stored_alphabet)[0]
        if is_covered and options.time_steps is None and options.max_label_length is None:
            return None
        points, counts = characters(columns)
        ids = labelling.character_ids(points)
        keep = np.ones(len(counts), bool)
        if (unknown := ids == UNKNOWN).any():
            affected = labels.per_text(unknown, counts) > 0
            if labelling.unknown == "error":
                record = int(affected.argmax())
                text = strings(columns, "label")[record]
                raise LabelError(
                    f"{chr(points[unknown.argmax()])!r} in {excerpt(text)} is not in the alphabet "
                    f"(the label of {excerpt(member.path(shard, record))}). "
                    "Open the dataset with unknown='strip' or 'skip', or with fold_case=True."
                )
            if labelling.unknown == "skip":
                keep = ~affected
                self.left_out["unknown"] += int(affected.sum())
            else:
                found, times = np.unique(points[unknown], return_counts=True)
                self.stripped.update(dict(zip(map(chr, found.tolist()), times.tolist(), strict=True)))
            ids, counts = labels.without_unknown(ids, counts)
        too_long = counts > (options.max_label_length or np.inf)
        if options.time_steps is not None:
            too_long |= labels.ctc_steps(ids, counts) > self._time_steps(options.time_steps, columns)
        self.left_out["too_long"] += int((too_long & keep).sum())
        return np.flatnonzero(keep & ~too_long)

    def _time_steps(self, time_steps: int | Callable[[int], int], columns: Columns) -> Array | int:
        if not callable(time_steps):
            return time_steps
        widths, which = np.unique(self._widths(columns), return_inverse=True)
        steps = np.array([time_steps(width) for width in widths.tolist()])
        if steps.dtype.kind not in "iuf":
            raise UsageError(f"time_steps must return a number for each width; got {steps[0]!r}")
        return steps[which]

    def labels(self, samples: Array, entries: Array) -> bytes:
        starts = self._label_starts[samples]
        return take_spans(self._labels, starts, starts + entries["label_length"])
