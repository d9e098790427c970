"""A bar chart of the speed-ups that have a target."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import TARGETS, speedup_cell
from benchmarks.verdict import CLOCKS, judge

STYLES = {"call": ("#2b6cb0", "call from Python"), "graph": ("#dd8a2e", "CUDA graph replay")}


def draw(rows, title, path):
    """Returns whether there was anything to draw."""
    shown = [row for row in rows if row["section"] == TARGETS and judge(row).speedup]
    if not shown:
        return False
    verdicts = [judge(row) for row in shown]
    speedups = [verdict.speedup for verdict in verdicts]
    clocks = [clock for clock in CLOCKS if any(clock in each for each in speedups)]
    figure = Figure(figsize=(8, 1.2 + 0.1 * (1 + len(clocks)) * len(shown)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(clocks)
    for slot, clock in enumerate(clocks):
        bars = {
            y + (slot + 0.5) * height - 0.4: each[clock] for y, each in enumerate(speedups) if clock in each
        }
        color, label = STYLES[clock]
        # Bars start at 1, so a loss points left.
        drawn = axes.barh(list(bars), [x - 1 for x in bars.values()], height, 1, color=color, label=label)
        labels = [speedup_cell(each, clock) for each in verdicts if clock in each.speedup]
        axes.bar_label(drawn, labels, padding=3, fontsize=8, zorder=4, bbox=dict(color="white", pad=0))
    places = [y for y, row in enumerate(shown) if row.get("target")]
    targets = [shown[y]["target"] for y in places]
    axes.scatter(targets, places, marker="|", s=150, color="black", label="target", zorder=3)
    values = [1, *targets, *(x for each in speedups for x in each.values())]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(values) / 1.4, max(values) * 2), ylim=(len(shown) - 0.4, -0.6), title=title)
    axes.set_xlabel("times faster than the best peer")
    axes.xaxis.set_major_formatter("{x:g}")
    names = [f"{row['work']}, {row['mode']}".removesuffix(", forward + backward") for row in shown]
    names = [
        name + f", {row['workload']}" * (names.count(name) > 1)
        for name, row in zip(names, shown, strict=True)
    ]
    axes.set_yticks(range(len(shown)), names, fontsize=9)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "fastfm"}
    ):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None})
    return True
