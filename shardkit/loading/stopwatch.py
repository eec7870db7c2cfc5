"""Where a loader's time goes, readable from another process while a batch is still being built."""

import time
from collections import Counter
from collections.abc import Sequence
from mmap import mmap

IDLE, READ, DECODE, TRANSFORM = range(4)
STOPWATCH_BYTES = 8 * 6


class Stopwatch:
    """Six numbers: the seconds of each stage, the present stage, and since when."""

    def __init__(self, memory: mmap | None = None) -> None:
        self._cells = memoryview(bytearray(STOPWATCH_BYTES) if memory is None else memory).cast("d")

    def enter(self, stage: int) -> None:
        cells, now = self._cells, time.monotonic()
        cells[int(cells[4])] += now - cells[5]
        cells[4], cells[5] = stage, now

    def stop(self) -> None:
        """Keep the totals, and let go of the shared memory."""
        self._cells = memoryview(bytearray(self._cells)).cast("d")
        self.enter(IDLE)

    def totals(self) -> list[float]:
        *totals, stage, since = map(float, self._cells)
        totals[int(stage)] += time.monotonic() - since
        return totals


def seconds_by_stage(builders: Sequence[Stopwatch], fetcher: Stopwatch) -> Counter[int]:
    """Return the seconds of each stage for a typical builder. All of them wait while records are fetched."""
    totals = [builder.totals() for builder in builders]
    seconds = {stage: sum(own[stage] for own in totals) / len(totals) for stage in (READ, DECODE, TRANSFORM)}
    return Counter(seconds | {READ: seconds[READ] + fetcher.totals()[READ]})
