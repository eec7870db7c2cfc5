"""One table and one plot of all races: each of shardkit's interfaces against the fastest peer."""

import re
from collections.abc import Iterator
from pathlib import Path

Races = dict[str, dict[str, float]]
_OURS = re.compile("shardkit|tf_dataset|torch_loader|torch_dataset|`batches`")


def _compared(races: Races) -> Iterator[tuple[str, dict[str, float], dict[str, float]]]:
    for title, rates in races.items():
        ours = {name: rate for name, rate in rates.items() if _OURS.search(name)}
        peers = dict(
            sorted(((name, rate) for name, rate in rates.items() if name not in ours), key=lambda one: -one[1])
        )
        if ours and peers:
            yield title, ours, peers


def table(races: Races) -> str:
    lines = ["| Job | shardkit, a second | Peers, fastest first | Against the fastest |", "|---|---|---|---|"]
    for title, ours, peers in _compared(races):
        cells = [
            "<br>".join(f"{name} {float(f'{rate:.3g}'):,.0f}" for name, rate in own.items()) for own in (ours, peers)
        ]
        ratios = "<br>".join(f"{rate / max(peers.values()):.1f}x" for rate in ours.values())
        lines.append(f"| {title} | {cells[0]} | {cells[1]} | {ratios} |")
    return "\n".join(lines)


def plot(races: Races, file: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in _compared(races) if max(row[1].values()) < 20 * max(row[2].values())]  # else off the scale
    figure = Figure((9, 1.2 + 0.27 * len(rows)), layout="constrained")
    axes, points = figure.add_subplot(xscale="log"), {}
    for place, (_, ours, peers) in enumerate(rows):
        for name, rate in ours.items():
            interface = re.search("`(.*?)`", name)[1]
            points.setdefault("command line" if " " in interface else interface, []).append(
                (rate / max(peers.values()), place)
            )
    for (interface, own), marker in zip(points.items(), "osD^vPX", strict=False):
        axes.scatter(*zip(*own, strict=True), label=interface, marker=marker, alpha=0.8, zorder=3)
    titles = [f"{title} / {next(iter(peers)).split(',')[0]}".replace("`", "") for title, _, peers in rows]
    axes.set_yticks(range(len(rows)), titles, fontsize=8)
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8], [f"{tick}x" for tick in ticks])
    axes.set(xlabel="Speed against the fastest peer", ylim=(len(rows) - 0.5, -0.5))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(file, dpi=100)
