"""Corpora, cache control, and races between whole processes."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).resolve().parent.parent
SHARDKIT = [str(Path(sys.executable).with_name("shardkit"))]
Command = list[str | Path | int]


def peer(module: str, *arguments: str | Path | int) -> Command:
    return [sys.executable, SCRIPTS / "bench" / f"{module}.py", *arguments]


@dataclass(frozen=True)
class Bench:
    folder: Path
    repeats: int
    scale: float
    seed: int
    races: dict[str, dict[str, float]] = field(default_factory=dict)  # the medians of each

    @property
    def out(self) -> Path:
        return self.folder / "out"

    @property
    def crops(self) -> list[str]:
        """The corpora behind the headline figures: the real one too, where its files are at hand."""
        return ["real", "crops"] if os.environ.get("SHARDKIT_REAL_DATA") else ["crops"]

    def rows(self, count: int) -> int:
        return max(1, int(count * self.scale))

    def corpus(self, kind: str, count: int) -> Path:
        """Return the manifest of a generated corpus, making it on first use."""
        root = self.folder / f"{kind}-{count}-{self.seed}"
        if not (root / "complete").exists():
            run([sys.executable, SCRIPTS / "make_corpus.py", kind, root, count, "--seed", self.seed])
            (root / "complete").touch()
        return root / "manifest.txt"

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()

    def race(self, title: str, unit: str, contenders: dict[str, Callable[[], float]]) -> dict[str, float]:
        """Alternate contenders that each return a rate. Print medians, and how far ahead the first one is."""
        results: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.repeats):
            for name, contender in contenders.items():
                results[name].append(contender())
        medians = {name: statistics.median(rates) for name, rates in results.items()}
        self.races[title] = medians
        ours = next(iter(medians.values()))
        print(f"\n{title}\n\n| | {unit} | range | first row against this |\n|---|---|---|---|")
        for name, rates in results.items():
            spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
            print(f"| {name} | {medians[name]:,.0f} | {spread} | {ours / medians[name]:.2f}x |", flush=True)
        return medians


def repeated(manifest: Path, rows: int) -> Path:
    """Return a manifest of `rows` rows beside another, going through its images as often as it takes."""
    lines, longer = manifest.read_text().splitlines(keepends=True), manifest.with_name(f"rows-{rows}.txt")
    with longer.open("w") as file:
        for start in range(0, rows, len(lines)):
            file.writelines(lines[: rows - start])
    return longer


def images_of(manifest: Path) -> list[str]:
    cells = manifest.read_text().replace("\t", "\n").splitlines()
    return sorted({f"{manifest.parent}/{cell}" for cell in cells if cell.endswith((".jpg", ".png"))})


def files_of(folder: Path) -> list[str]:
    return [str(file) for file in folder.rglob("*") if file.is_file()]


def _advise(paths: list[str], advice: int) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, advice)
        os.close(fd)


def warm(paths: list[str]) -> None:
    _advise(paths, os.POSIX_FADV_WILLNEED)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 16):
                pass


def chill(paths: list[str]) -> None:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_advise, (paths[::2], paths[1::2]), [os.POSIX_FADV_DONTNEED] * 2))


def run(command: Command, **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def seconds(command: Command) -> float:
    started = time.perf_counter()
    run(command)
    return time.perf_counter() - started


def family_memory(process: psutil.Process, field: str = "rss") -> int:
    total = 0
    with suppress(psutil.Error):
        for member in process, *process.children(recursive=True):
            total += (member.memory_info() if field == "rss" else member.memory_full_info())._asdict()[field]
    return total


def footprint(command: Command, pause: float = 0.02) -> tuple[int, float]:
    """Return the peak of the resident memory of all of a command's processes together, and its own CPU seconds."""
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    peak, busy = 0, 0.0
    while process.poll() is None:
        peak = max(peak, family_memory(process))
        with suppress(psutil.Error):
            busy = sum(process.cpu_times()[:2])
        time.sleep(pause)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return peak, busy


@contextmanager
def serving(command: Command) -> Iterator[str]:
    """Run a server, and yield the first line that it prints."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def stay_on_loopback() -> None:
    """Give cloud clients dummy keys, so that none looks for a metadata server."""
    keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    os.environ.update(keys, AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
