"""What a run is waiting for, when no task has finished for a while."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from shardkit import machine
from shardkit.manifest import Manifest
from shardkit.stalls import Watchdog, doctor_command, stall_seconds
from shardkit.writing.workers import Pool, Task


class Waiting(Watchdog):
    def __init__(self, pool: Pool, manifests: list[Manifest]) -> None:
        # A task has thousands of rows, so it may take longer than a batch.
        super().__init__(self._stall, seconds := 5 * stall_seconds(), least=0.9 * seconds)
        self._pool, self._manifests = pool, manifests
        self._pending: dict[Any, tuple[str, int]] = {}  # by tag: what a task does, and its manifest

    def expect(self, tag: Any, what: str, source: int = 0) -> None:
        self._pending[tag] = what, source

    def results(self, tasks: Iterable[Task]) -> Generator[tuple[Any, Any], None, None]:
        self.begin_wait()
        with closing(self._pool.run(tasks)) as results:
            for tag, result in results:
                del self._pending[tag]
                self.begin_wait()
                yield tag, result
        self.end_wait()

    def _stall(self) -> str:
        what, source = next(iter(self._pending.copy().values()), ("its workers", 0))
        own, others = machine.measure(0.5, self._pool.pids)
        crowding, manifest = machine.crowding(others), self._manifests[source]
        if own > 0.5 * (len(self._pool.pids) or 1):
            what = "images to be decoded"
        is_elsewhere = manifest.root.store not in (manifest.input.home, manifest.input.database)
        command = doctor_command(manifest.name, *["--root", manifest.root] * is_elsewhere)
        return f"the write has stalled, waiting for {what}. {crowding}To see more, run: {command}"
