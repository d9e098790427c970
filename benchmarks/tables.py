"""Rows of results as Markdown, and as terse text."""

from benchmarks.verdict import CLOCKS, OURS, judge

LEGEND = """\
Times are whole medians, and memory is all that one call allocates; nothing is taken off either.
A speed-up is over the best peer ([the method](speed.md#method)): below 1 is a loss, and `tie` is within the
noise of 1. Activation memory is the peak without results and gradients. A pair in a memory column is
fastfm's, then the best peer's. On a GPU, `a / b` is a call from Python, then a replay from a CUDA graph.
"""
# A row's `section`, and what the page says under that heading.
SECTIONS = TARGETS, LIMITS, SHAPES, WHOLE = (
    "Targets",
    "Limits",
    "Other workloads",
    "Models, steps and raw data",
)
CAPTIONS = {
    LIMITS: """\
Bold misses its limit. Lag is µs behind eager PyTorch: at most 10 forward, and 50 with the backward.
The plain backend needs 0.7 times eager's speed, in 100% of its peak memory. Four times the work may take
six times the time and the memory. A first call has 10 s with an empty cache, and 1 s with a warm one.""",
    SHAPES: "Speed-ups over the best peer. Bold lags eager PyTorch by more than the limit.",
}


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _millis(seconds):
    return _number(seconds * 1e3) if seconds >= 1e-3 else f"{seconds * 1e3:.3f}"


def _by_clock(values, show):
    return " / ".join(show(values[clock]) for clock in CLOCKS if clock in values)


def speedup_cell(verdict, clock):
    return "tie" if clock in verdict.ties else _number(verdict.speedup[clock])


def _speedups(verdict):
    return " / ".join(speedup_cell(verdict, clock) for clock in verdict.speedup)


def _megabytes(verdict, kind):
    return ", ".join(_number(size / 1e6) for size in verdict.memory.get(kind, ()))


def _target(row):
    forms = {
        "target": "{:g}x".format,
        "peak_target": "{:.0%} peak".format,
        "activation_target": "{:.0%} activation".format,
        "lag_limit": lambda seconds: f"lag {seconds * 1e6:g} µs",
        "time_limit": lambda seconds: f"{seconds * 1e3:,g} ms",
        "growth_limit": "growth {:g}x".format,
    }
    return ", ".join(form(row[key]) for key, form in forms.items() if row.get(key))


def _met(verdict):
    missed = ["speed" if demand == "call" else demand for demand, met in verdict.met.items() if not met]
    if not missed:
        return "yes" if verdict.met else ""
    return "no" if len(missed) == len(verdict.met) else "not " + ", ".join(missed)


def _growth(verdict):
    return ", ".join(f"{factor:.1f}" for factor in verdict.growth.values())


def summary(row):
    """The cells of a row, by column."""
    figures, verdict = row["contenders"], judge(row)
    return {key: row[key] for key in ("work", "workload", "mode")} | {
        "fastfm, ms": _by_clock(figures[OURS], _millis),
        "best peer": " / ".join(dict.fromkeys(verdict.best.values())),
        "its ms": _by_clock({clock: figures[name][clock] for clock, name in verdict.best.items()}, _millis),
        "speed-up": _speedups(verdict),
        "over naive": "" if verdict.over_naive is None else _number(verdict.over_naive),
        "peak, MB": _megabytes(verdict, "peak"),
        "activation, MB": _megabytes(verdict, "activation"),
        "of the floor": _by_clock(verdict.floor_share, "{:.0%}".format),
        "growth": _growth(verdict),
        "target": _target(row),
        "met": _met(verdict),
    }


def _one_cell(row):
    """The figure that a row is there for."""
    verdict = judge(row)
    if verdict.growth:
        cell = _growth(verdict)
    elif row.get("time_limit"):
        cell = f"{row['contenders'][OURS]['call']:.2f} s"
    elif row["section"] == LIMITS and verdict.lag is not None:
        cell = f"{verdict.lag * 1e6:+,.0f}"
    elif "peak" in verdict.met:
        ours, theirs = verdict.memory["peak"]
        cell = f"{_speedups(verdict)}, {ours / theirs:.0%}"
    else:
        cell = _speedups(verdict)
    return cell if all(verdict.met.values()) else f"**{cell}**"


def _op_by_case(rows):
    """A line for each workload and mode, with a column for each op."""
    lines = {}
    for row in rows:
        label = f"{row['workload']}, {row['mode']}"
        lines.setdefault(label, {"case": label})[row["work"]] = _one_cell(row)
    return list(lines.values())


def _cells(lines):
    """A heading and the lines, without the columns that are empty."""
    names = dict.fromkeys(name for line in (max(lines, key=len), *lines) for name in line)
    columns = [name for name in names if any(line.get(name) for line in lines)]
    return [columns, *([line.get(name, "") for name in columns] for line in lines)]


def _markdown(lines):
    heading, *body = _cells(lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (heading, ["---"] * len(heading), *body))


def notes(rows):
    """Why a figure is missing."""
    reasons = {"error": "failed", "no_graph": "cannot be captured", "no_memory": "has no memory figure"}
    return [
        f"{row['work']}, {row['workload']}, {row['mode']}: {name} {words} ({figures[key]})"
        for row in rows
        for name, figures in row["contenders"].items()
        for key, words in reasons.items()
        if key in figures
    ]


def tally(rows):
    judged = [verdict.met.values() for verdict in map(judge, rows) if verdict.met]
    text = f"{sum(map(all, judged))} of {len(judged)} cases meet all their targets and limits."
    if failed := sum(any("error" in each for each in row["contenders"].values()) for row in rows):
        text += f" A peer failed to run in {failed} of the cases; the data file says why."
    return text


def as_text(rows):
    cells = _cells(
        [summary(row) | {"mode": row["mode"].replace("forward + backward", "both")} for row in rows]
    )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([*table, *notes(rows), tally(rows)])


def as_markdown(rows, sections):
    parts = []
    for section in sections:
        if chosen := [row for row in rows if row["section"] == section]:
            parts.append(f"### {section}")
            if section in CAPTIONS:
                parts += [CAPTIONS[section], _markdown(_op_by_case(chosen))]
            else:
                parts.append(_markdown([summary(row) for row in chosen]))
    return "\n\n".join(parts)
