"""Rows of results as Markdown, and as terse text."""

from benchmarks.verdict import CLOCKS, NAIVE, OURS, ZEROINGS, judge

LEGEND = """\
Times are medians in µs and include zeroing a dense table gradient.
Ratios have each side's own time for that taken off.
A pair `a / b` is a synchronised call from Python, then a replay from a CUDA graph.

| column | meaning |
|---|---|
| speed-up | over the fastest peer: `eager` PyTorch, the same gathering with `index_select`, \
or `compiled`. On a CPU the ops are judged against the eager forms alone. Below 1 is a loss. |
| naive | speed-up of a call over `fastfm.reference`, where that fits in memory |
| peak, MB | all that one call allocates: fastfm, then the fastest peer |
| memory | activation memory (the peak without results and gradients) as a share of the fastest peer's |
| floor | the share reached of the speed that the GPU's measured bandwidth and arithmetic rates allow |
| target | a speed-up, which 70% of the floor also meets; `lag`: at most 50 µs behind eager PyTorch |
| met | `yes`, `no`, or which parts are missed |
"""


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _by_clock(values, show):
    return " / ".join(show(values[clock]) for clock in CLOCKS if clock in values)


def _times(figures):
    return "failed" if "error" in figures else _by_clock(figures, _micros)


def _target(row):
    forms = {
        "target": "{:g}x",
        "naive_target": "{:g}x naive",
        "memory_target": "{:.0%} memory",
        "lag_limit": "lag",
    }
    return ", ".join(form.format(row[key]) for key, form in forms.items() if row.get(key))


def _met(verdict):
    missed = [demand for demand, met in verdict.met.items() if not met]
    if not missed:
        return "yes" if verdict.met else ""
    return "no" if len(missed) == len(verdict.met) else "not " + ", ".join(missed)


def summary(row):
    """The cells of a row, by column."""
    figures, verdict = row["contenders"], judge(row)
    best = list(dict.fromkeys(verdict.best.values()))
    peaks = [figures[name]["peak"] for name in (OURS, *best[-1:]) if "peak" in figures[name]]
    return {
        "work": row["work"],
        "workload": row["workload"],
        "mode": row["mode"],
        OURS: _times(figures[OURS]),
        "best peer": " / ".join(best),
        "its time": _by_clock({clock: figures[name][clock] for clock, name in verdict.best.items()}, _micros),
        "speed-up": _by_clock(verdict.speedup, _number),
        "naive": "" if verdict.over_naive is None else _number(verdict.over_naive),
        "peak, MB": ", ".join(_number(peak / 1e6) for peak in peaks),
        "memory": "" if verdict.memory_ratio is None else f"{verdict.memory_ratio:.0%}",
        "floor": _by_clock(verdict.floor_share, "{:.0%}".format),
        "target": _target(row),
        "met": _met(verdict),
    }


def _micros(seconds):
    return _number(seconds * 1e6)


def _labels(row):
    return {key: row[key] for key in ("work", "workload", "mode")}


def _columns(lines, leaving_out=()):
    names = dict.fromkeys(name for line in lines for name, cell in line.items() if cell)
    order = [*max(lines, key=len), *names]
    return [name for name in dict.fromkeys(order) if name in names and name not in leaving_out]


def _markdown(lines):
    columns = _columns(lines)
    cells = [columns, ["---"] * len(columns), *([line.get(name, "") for name in columns] for line in lines)]
    return "\n".join("| " + " | ".join(each.replace("|", r"\|") for each in line) + " |" for line in cells)


def notes(rows):
    """Why a figure is missing."""
    reasons = {"error": "failed", "no_graph": "cannot be captured", "no_memory": "has no memory figure"}
    return [
        f"{', '.join(_labels(row).values())}: {name} {words} (`{figures[key].replace('`', '')}`)"
        for row in rows
        for name, figures in row["contenders"].items()
        for key, words in reasons.items()
        if key in figures
    ]


def tally(rows):
    judged = [verdict.met.values() for verdict in map(judge, rows) if verdict.met]
    return f"{sum(map(all, judged))} of {len(judged)} cases meet all their targets."


def as_text(rows):
    lines = [summary(row) for row in rows]
    for line in lines:
        line["mode"] = line["mode"].replace("forward + backward", "both").replace(", ", "-")
    columns = _columns(lines, leaving_out=("peak, MB",))
    cells = [columns, *([line[name].replace(" / ", "/") for name in columns] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = [" ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([*table, *notes(rows), tally(rows)])


def as_markdown(rows):
    """One table for each kind of work, then every contender's time, then what is missing."""
    parts = [tally(rows)]
    for work in dict.fromkeys(row["work"] for row in rows):
        lines = [summary(row) | {"work": ""} for row in rows if row["work"] == work]
        parts += [f"### {work}", _markdown(lines)]
    last = (NAIVE, *ZEROINGS)
    names = sorted(
        {name for row in rows for name in row["contenders"]}, key=lambda n: (n != OURS, n in last, n)
    )
    times = [_labels(row) | {name: _times(row["contenders"].get(name, {})) for name in names} for row in rows]
    parts += ["### Every contender's time", _markdown(times)]
    if missing := notes(rows):
        parts += ["### Missing figures", "\n".join(f"- {note}" for note in missing)]
    return "\n\n".join(parts)
