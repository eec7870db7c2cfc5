"""A size-bounded disk cache of shards' chunks, which several processes may share.

Training reads in cycles, where evicting the oldest chunk would evict each just before its next
use. So a full cache keeps what it has, and makes room only by dropping shards that no loader has
touched for an hour.
"""

import fcntl
import math
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.shards import ShardRange, ShardReader
from shardkit.errors import Fault
from shardkit.runtime.arrays import joined_ranges
from shardkit.runtime.display import logger

CHUNK = 1 << 18
_IDLE_SECONDS = 3600

Chunk = tuple[int, int]  # shard, number in it


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str], limit: int) -> None:
        self._folder, self._limit = Path(folder).expanduser().absolute() / "shardkit-chunks", limit
        self._next_sweep = 0.0
        self._has_failed = False

    def _path(self, shards: ShardReader, chunk: Chunk) -> Path:
        shard = shards.shards[chunk[0]]
        return self._folder / f"{shard.crc32c:08x}{shard.sidecar_crc32c:08x}-{shard.size}" / str(chunk[1])

    def _load(self, path: Path) -> bytes | None:
        with suppress(OSError):
            data = path.read_bytes()
            if len(data) > 4 and crc32c(data[:-4]).to_bytes(4, "little") == data[-4:]:
                return data[:-4]
        return None

    def _sweep(self, needed: int) -> int:
        """Count what is stored, and drop idle shards until `needed` more bytes fit. Return the count."""
        folders = sorted((path.stat().st_mtime, path) for path in self._folder.iterdir() if path.is_dir())
        sizes = {path: sum(chunk.stat().st_size for chunk in path.iterdir()) for _, path in folders}
        used = sum(sizes.values())
        for touched, path in folders:
            if used > self._limit or (used + needed > self._limit and time.time() - touched > _IDLE_SECONDS):
                shutil.rmtree(path)
                used -= sizes[path]
        return used

    def _keep(self, chunks: dict[Path, bytes]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / "used", "a+") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            ledger.seek(0)
            text, needed = ledger.read(), sum(map(len, chunks.values()))
            used = int(text) if text.isdigit() else None
            if used is None or (used + needed > self._limit and time.monotonic() >= self._next_sweep):
                used, self._next_sweep = self._sweep(needed), time.monotonic() + 60
            ledger.truncate(0)  # if this process dies now, the next one counts afresh
            for path, data in chunks.items():
                if used + len(data) + 4 <= self._limit:
                    path.parent.mkdir(exist_ok=True)
                    used += path.write_bytes(data + crc32c(data).to_bytes(4, "little"))
            ledger.write(str(used))

    def _download(self, shards: ShardReader, missing: list[Chunk]) -> dict[Chunk, bytes | Fault]:
        numbers, firsts = np.array(missing).T
        series, _ = joined_ranges(numbers, firsts, firsts + 1, window=16)
        ranges = [(shard, first * CHUNK, min(end * CHUNK, shards.shards[shard].size)) for shard, first, end in series]
        return {
            (shard, first + at): data if isinstance(data, Fault) else data[at * CHUNK : (at + 1) * CHUNK]
            for (shard, first, end), data in zip(series, shards.ranges(ranges), strict=True)
            for at in range(end - first)
        }

    def ranges(self, shards: ShardReader, wanted: Sequence[ShardRange]) -> list[bytes | Fault]:
        """As `Store.ranges`, with shards by number."""
        needs = [[(shard, n) for n in range(start // CHUNK, math.ceil(stop / CHUNK))] for shard, start, stop in wanted]
        paths = {chunk: self._path(shards, chunk) for need in needs for chunk in need}
        held: dict[Chunk, bytes | Fault] = {chunk: data for chunk, path in paths.items() if (data := self._load(path))}
        fresh = self._download(shards, sorted(paths.keys() - held.keys())) if len(held) < len(paths) else {}
        try:
            for folder in {paths[chunk].parent for chunk in held}:
                os.utime(folder)
            if fresh:
                self._keep({paths[chunk]: data for chunk, data in fresh.items() if isinstance(data, bytes) and data})
        except OSError as error:
            if not self._has_failed:
                cause = error.strerror
                logger.warning("Cannot write to the cache %s (%s); reading goes on without it", self._folder, cause)
            self._has_failed = True
        held |= fresh
        pieces: list[bytes | Fault] = []
        for (_, start, stop), need in zip(wanted, needs, strict=True):
            whole = b"".join(part for part in map(held.get, need) if isinstance(part, bytes))
            first = held[need[0]]
            pieces.append(first if isinstance(first, Fault) else whole[start % CHUNK :][: stop - start])
        return pieces

    def forget(self, shards: ShardReader) -> None:
        """Drop a dataset's chunks, one of which came damaged from the store."""
        for number in range(len(shards.shards)):
            shutil.rmtree(self._path(shards, (number, 0)).parent, ignore_errors=True)
        with suppress(OSError):
            os.truncate(self._folder / "used", 0)
