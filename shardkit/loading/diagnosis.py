"""Say what a loader is waiting for, while it waits or after a pass."""

from collections import Counter

import numpy as np

from shardkit.loading.fetcher import Fetcher
from shardkit.loading.pipeline import Pipeline
from shardkit.loading.stopwatch import DECODE, READ, TRANSFORM
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime import machine
from shardkit.runtime.display import counted
from shardkit.runtime.progress import doctor_command

_LOOK_SECONDS = 0.5
_CAUSES = {READ: "storage", DECODE: "decode", TRANSFORM: "transform"}


class StallDiagnosis:
    """It holds no loader, which its watchdog's thread would keep alive."""

    def __init__(self, view: View, fetcher: Fetcher) -> None:
        self._view, self._fetcher = view, fetcher
        self.pipeline: Pipeline | None = None

    def _awaited_shards(self, request: BatchRequest | None) -> str:
        if request and request.records is None:
            shards = self._view.splits[int(request.sources[0])].shards
            numbers = np.unique(request.entries["shard"][request.sources == request.sources[0]]).tolist()
        else:
            shards, numbers = self._fetcher.last_asked
        if not numbers:
            return str(shards.store)
        others = f" and {counted(len(numbers) - 1, 'other shard')}" if len(numbers) > 1 else ""
        return shards.store.locate(shards.names[numbers[0]]) + others

    def cause(self, is_recent: bool) -> tuple[str, str]:
        """Return the stage that took the most time, just now or over the whole pass, and sentences on it."""
        pipeline = self.pipeline
        assert pipeline
        before = pipeline.spent() if is_recent else Counter[int]()
        _, others = machine.measure(_LOOK_SECONDS, pipeline.pids)
        [(stage, seconds)] = (pipeline.spent() - before or pipeline.spent()).most_common(1)
        what = {
            READ: f"storage, reading {self._awaited_shards(pipeline.awaited)}",
            DECODE: "images to be decoded",
            TRANSFORM: "your transform",
        }[stage]
        crowding, split = machine.crowding(others), self._view.splits[0]
        options = [] if split.name == "train" else ["--split", split.name]
        command = doctor_command(split.shards.store, *options)
        detail = f"waiting for {what if seconds else 'its workers to start'}. {crowding}To see more, run: {command}"
        return "other processes" if crowding and stage == DECODE else _CAUSES[stage], detail

    def stall(self) -> str:
        return f"the loader has stalled, {self.cause(is_recent=True)[1]}"
