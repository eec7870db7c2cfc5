"""Put into words what a loader has been waiting for."""

from collections import Counter

import numpy as np

from shardkit import machine
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.planner import Planner
from shardkit.reading.stages import DECODE, READ, TRANSFORM
from shardkit.stalls import doctor_command

_LOOK_SECONDS = 0.5
CAUSES = {READ: "storage", DECODE: "decode", TRANSFORM: "transform"}


class Blame:
    """Holds no loader, which its watchdog's thread would keep alive."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.pipeline: Pipeline | None = None

    def _shards(self, pipeline: Pipeline) -> str:
        planner, task = self._planner, pipeline.awaited
        if task and task.records is None:
            member = planner.members[source := int(task.sources[0])]
            numbers = np.unique(task.entries["shard"][task.sources == source]).tolist()
        else:
            member, numbers = planner.fetching
        if not numbers:
            return str(member.shards.store)
        others = f" and {len(numbers) - 1} other shard{'s' * (len(numbers) > 2)}" if len(numbers) > 1 else ""
        return member.shards.store.locate(member.shards.names[numbers[0]]) + others

    def cause(self, is_recent: bool) -> tuple[str, str]:
        """Return the stage that took the most time, just now or over the whole pass, and sentences on it."""
        pipeline = self.pipeline
        assert pipeline
        before = pipeline.spent() if is_recent else Counter[int]()
        _, others = machine.measure(_LOOK_SECONDS, pipeline.pids)
        [(stage, seconds)] = (pipeline.spent() - before or pipeline.spent()).most_common(1)
        what = {
            READ: f"storage, reading {self._shards(pipeline)}",
            DECODE: "images to be decoded",
            TRANSFORM: "your transform",
        }[stage]
        crowding = machine.crowding(others)
        member = self._planner.members[0]
        command = doctor_command(member.shards.store, *["--split", member.split] * (member.split != "train"))
        cause = "other processes" if crowding and stage == DECODE else CAUSES[stage]
        return (
            cause,
            f"waiting for {what if seconds else 'its workers to start'}. {crowding}To see more, run: {command}",
        )

    def stall(self) -> str:
        return f"the loader has stalled, {self.cause(is_recent=True)[1]}"
