"""Draws comparisons as bars: the median of each contender, with a line from its least run to its greatest."""

import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.peers.results import DISTRL, Comparison

NAMES = {
    "sbx": "SBX",
    "sb3": "Stable-Baselines3",
    "sample-factory": "Sample Factory",
    "tf-agents": "TF-Agents",
    "rltools": "RLtools",
    "rsl-rl": "RSL-RL",
    "pufferlib": "PufferLib",
}
OURS, THEIRS, INK = "#1f6fd0", "#b8bec6", "#22262b"


def draw_bars(axes: Axes, comparison: Comparison) -> None:
    contenders = comparison.fastest_first()
    end = min(max(comparison.values(name)[-1] for name in contenders), comparison.limit or float("inf"))
    for row, name in enumerate(contenders):
        values, median = comparison.values(name), comparison.median(name)
        low, middle, high = (min(value, end) for value in (values[0], median, values[-1]))
        axes.barh(row, middle, 0.7, color=OURS if name == DISTRL else THEIRS)
        axes.plot([low, high], [row, row], color=INK, linewidth=1, marker="|", markersize=5)
        weight = "bold" if name == DISTRL else "normal"
        axes.text(high + 0.015 * end, row, comparison.show(median), va="center", size=9, weight=weight, color=INK)
    axes.set_yticks(range(len(contenders)), [NAMES.get(name, name) for name in contenders], size=9)
    axes.set(xlim=(0, 1.25 * end), ylim=(len(contenders) - 0.5, -0.5), xticks=[])
    better = "shorter" if comparison.limit else "longer"
    axes.set_title(f"{comparison.title} ({better} is better)", loc="left", size=10, weight="bold", color=INK)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(comparisons: list[Comparison], path: Path) -> None:
    if not (comparisons := [comparison for comparison in comparisons if comparison.runs]):
        return
    rows = [len(comparison.runs) for comparison in comparisons]
    figure = Figure((7.5, 0.24 * sum(rows) + 0.42 * len(rows) + 0.3), layout="constrained")
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=rows)[:, 0]
    for axes, comparison in zip(panels, comparisons, strict=True):
        draw_bars(axes, comparison)
    machines = "; ".join(sorted({comparison.machine for comparison in comparisons}))
    figure.supxlabel(f"Bars are medians, and lines span the runs. {machines}.", size=8, color=INK)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    if path.suffix != ".png":
        figure.savefig(path)
        return
    # A palette makes the file a third of the size.
    figure.savefig(pixels := io.BytesIO(), dpi=120)
    Image.open(pixels).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)
