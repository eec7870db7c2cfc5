"""The split that the data and the options send each row of a run to, before any holdout."""

import numpy as np

from shardkit.dataset.index import Index
from shardkit.errors import UsageError
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import remark
from shardkit.sources.manifest import Manifest
from shardkit.sources.splits import Part, SplitChoice, destinations, distinct, looks_held_out, named_by_paths
from shardkit.sources.spool import Spool

UNWANTED = 255  # in place of the number of a split, for the rows that --only-split leaves out


def expected_splits(manifests: list[Manifest]) -> list[str]:
    """Return the splits as far as they are known before any row is read."""
    splits: list[str] = []
    for one in manifests:
        named = None if one.splits.ignore else one.splits.only or one.named_split
        splits += one.dataset.destinations.values() if one.dataset else [one.splits.split or named or "train"]
    return distinct(splits)


def _refuse_other_splits_list(manifest: Manifest, index: Index) -> None:
    """A list that is appended on its own goes to train, unless it seems to be another split's."""
    own_splits = [name for name, own in index.splits.items() if not own.drawn_from]
    lists = {name: [one["name"] for run in index.runs_of(name) for one in run.manifests] for name in own_splits}
    # A run names all of its lists for each of its splits, so the name is the better evidence.
    *earlier, split = named_by_paths([*lists.get("train", []), manifest.given_name])
    if not looks_held_out(manifest.given_name) or set(earlier) == {split}:
        made = [name for name, own in lists.items() if manifest.name in own]
        split = made[0] if made and "train" not in made else None
    if split:
        raise UsageError(
            f"{manifest.name} seems to be for the split '{split}', but would be added to 'train'. "
            f"Give --split {split}, or --split train if it belongs there."
        )


class Destinations:
    def __init__(self, spool: Spool, appended_to: Index | None, quiet: bool) -> None:
        self._spool = spool
        self._by_part: dict[int, list[str | None]] = {}  # for each manifest's number
        groups: dict[SplitChoice, dict[int, list[Part]]] = {}
        unnamed = [
            one for one in spool.manifests if not one.manifest.named_split and one.manifest.splits.manifest is None
        ]
        folders = [folder for one in unnamed for folder in one.row_splits.folders]
        for number, spooled in enumerate(spool.manifests):
            parts = spooled.row_splits.parts(folders if spooled in unnamed else [])
            if dataset := spooled.manifest.dataset:  # whose reader has applied the options
                self._by_part[number] = [part.split or next(iter(dataset.destinations.values())) for part in parts]
            else:
                groups.setdefault(spooled.manifest.splits, {})[number] = parts
        for choice, group in groups.items():
            remedy = "Give --split once for each manifest." if len(group) > 1 else "Give it one."
            decided = iter(destinations([part for parts in group.values() for part in parts], choice, remedy))
            for number, parts in group.items():
                if appended_to and choice == SplitChoice() and not any(part.split for part in parts):
                    _refuse_other_splits_list(spool.manifests[number].manifest, appended_to)
                self._by_part[number] = [next(decided) for _ in parts]
                self._tell(number, parts, quiet)
        self.splits = distinct(split for number in sorted(self._by_part) for split in self._by_part[number])

    def _tell(self, number: int, parts: list[Part], quiet: bool) -> None:
        spooled = self._spool.manifests[number]
        told = list(spooled.row_splits.remarks)
        for part, split in dict.fromkeys(zip(parts, self._by_part[number], strict=True)):
            if split is None:
                told.append(f"{part.place} is left out")
            elif part.split:
                told.append(f"{part.place} goes to the split '{split}'")
        if told:
            spooled.remarks += told
            remark("\n".join(told), quiet)

    def numbers(self, splits: list[str]) -> Array:
        """Return the place of each row's split among `splits`."""
        numbers = np.empty(len(self._spool), np.uint8)
        for number, spooled in enumerate(self._spool.manifests):
            own = [UNWANTED if split is None else splits.index(split) for split in self._by_part[number]]
            # A line that does not parse is a reject of the first split that its manifest has rows for.
            by_part = np.array([min(own), *own], np.uint8)
            numbers[spooled.positions.start : spooled.positions.stop] = by_part[spooled.row_splits.numbers]
        return numbers
