"""The README's plot: each saver's cost, from the results of one workload."""

from pathlib import Path
from statistics import harmonic_mean, median
from typing import Any

from matplotlib.figure import Figure

OURS, THEIRS = "#d9480f", "#868e96"
# The key in a row, the panel's title, the scale, and the format of a label.
PANELS = (
    ("lost", "Lost per snapshot, ms", 1000, ",.0f"),
    ("durable", "Durable after, s", 1, ".1f"),
    ("restore", "Cold restore, s", 1, ".1f"),
    ("share", "Time spent training, %", 100, ".1f"),
)


def draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    rows = sorted((row for row in rows if row["durable"]), key=lambda row: -median(row["lost"]))
    panels = [panel for panel in PANELS if any(row[panel[0]] for row in rows)]
    figure = Figure(figsize=(8, 0.9 + 0.26 * len(rows)), layout="constrained")
    every_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (key, heading, scale, style) in zip(every_axes, panels, strict=True):
        middle = harmonic_mean if key == "share" else median
        values = [middle(row[key]) * scale if row[key] else None for row in rows]
        colours = [OURS if row["name"].startswith("stillframe") else THEIRS for row in rows]
        lengths = [max(value or 0, 0) for value in values]
        bars = axes.barh([row["name"] for row in rows], lengths, color=colours)
        labels = ["" if value is None else format(value, style) for value in values]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        axes.set_title(heading, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, max(lengths) * 1.3 or 1))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(title, fontsize=8, color="0.3")
    figure.savefig(path, dpi=110, metadata={"Software": None})
