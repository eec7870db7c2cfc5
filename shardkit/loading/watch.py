"""`shardkit.watch`: is a training loop bound by its input, or by its model?"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from shardkit.runtime.display import printable

_NOTICEABLE = 0.05  # of the time


@dataclass(frozen=True)
class Verdict:
    """The first batch is left out, since it pays for starting up."""

    steps: int = 0
    waiting_seconds: float = 0
    step_seconds: float = 0
    longest_wait: float = 0
    cause: str | None = None  # for shardkit's loaders: "storage", "decode", "transform" or "other processes"
    detail: str = ""

    @property
    def share(self) -> float:
        """Of the time, spent waiting."""
        return self.waiting_seconds / (self.waiting_seconds + self.step_seconds or 1)

    @property
    def bound(self) -> str:
        return "input" if self.share >= _NOTICEABLE else "model"

    @property
    def most_gain(self) -> float:
        """How many times as fast the loop would be if it never waited."""
        return 1 / max(1 - self.share, 1e-9)

    def __str__(self) -> str:
        if not self.steps:
            return self.detail or "too few batches to judge."
        figures = (
            f"{self.steps:,} steps of {self.step_seconds / self.steps * 1e3:.1f} ms waited {self.share:.1%} of the "
            f"time, and {self.longest_wait * 1e3:,.0f} ms at the longest"
        )
        if self.bound == "model":
            return f"bound by the model: {figures}. A faster loader would gain next to nothing."
        gain = f"at most {self.most_gain:.2f}x" if self.most_gain < 100 else "over 100x"
        return f"bound by input: {figures}. A faster loader could make it {gain} as fast. {self.detail}".strip()

    def explained(self, source: Any) -> Verdict:
        """Add the cause, if the batches are from one of shardkit's loaders."""
        diagnosis = getattr(getattr(source, "loader", source), "diagnosis", None)
        if self.bound == "model" or getattr(diagnosis, "pipeline", None) is None:
            return self
        cause, detail = diagnosis.cause(is_recent=False)  # type: ignore[union-attr]
        return replace(self, cause=cause, detail=f"It was {detail}")


def to_stderr(verdict: Verdict) -> None:
    sys.stderr.write(f"shardkit: {printable(str(verdict))}\n")


OnVerdict = Callable[[Verdict], object] | None


class Watched[Yielded]:
    """Yields what its iterable does, and has its attributes. `verdict` is that of the last pass."""

    def __init__(self, iterable: Iterable[Yielded], report: OnVerdict) -> None:
        self._iterable, self._report = iterable, report
        self.verdict = Verdict()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterable"), name)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Yielded]:
        steps, waiting, stepping, longest = -1, 0.0, 0.0, 0.0
        asked = perf_counter()
        try:
            for batch in self._iterable:
                given = perf_counter()
                steps += 1
                wait = given - asked
                try:
                    yield batch
                finally:
                    asked = perf_counter()
                    if steps:
                        waiting, stepping, longest = waiting + wait, stepping + asked - given, max(longest, wait)
        finally:
            self.verdict = Verdict(max(steps, 0), waiting, stepping, longest).explained(self._iterable)
            if self._report:
                self._report(self.verdict)


def watch[Yielded](loader: Iterable[Yielded], report: OnVerdict = to_stderr) -> Watched[Yielded]:
    """Wrap any iterable of batches. Each pass ends with a verdict, which goes to `report`."""
    return Watched(loader, report)
