"""Print a benchmark run, keep its rows in benchmarks/results/, and rewrite docs/results.md from those."""

import argparse
import json
import re
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.verdict import OURS

ROOT = Path(__file__).parents[1]
HEADING = """\
# Benchmark results

Written by `python -m benchmarks.report` from `benchmarks/results/`, which has every contender's figures.
"""


def read_run(path):
    """The rows of a `--results` or `--benchmark-json` file that have a time of ours."""
    rows = [entry["extra_info"] for entry in json.loads(path.read_text())["benchmarks"]]
    return [row for row in rows if "call" in row.get("contenders", {}).get(OURS, {})]


def merged(rows):
    """One row a case: a later one takes the place of an earlier one."""
    return list({(row["device"], row["work"], row["workload"], row["mode"]): row for row in rows}.values())


def _compact(value):
    if isinstance(value, dict):
        return {
            key: _compact(each) for key, each in value.items() if each is not None and key != "first_call"
        }
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _stored(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def keep(rows, folder):
    """Update each device's file, which has a line for each case."""
    folder.mkdir(parents=True, exist_ok=True)
    for device in {row["device"] for row in rows}:
        path = folder / ("-".join(re.findall(r"[a-z0-9]+", device.lower())) + ".jsonl")
        together = merged(_stored(path) + [_compact(row) for row in rows if row["device"] == device])
        draft = path.with_suffix(".draft")
        draft.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in together))
        draft.replace(path)


def write_page(folder, docs):
    """The device with the most cases is shown in full, and the others by their targets."""
    docs.mkdir(parents=True, exist_ok=True)
    parts = [HEADING, tables.LEGEND]
    runs = {path.stem: _stored(path) for path in sorted(folder.glob("*.jsonl"))}
    for place, name in enumerate(sorted(runs, key=lambda name: -len(runs[name]))):
        rows, picture = runs[name], f"results-{name}.svg"
        device, versions = rows[0]["device"], "; ".join(dict.fromkeys(row["versions"] for row in rows))
        parts += [f"## {device}\n", f"{versions}. {tables.tally(rows)}\n"]
        if place == 0 and chart.draw(rows, device, docs / picture):
            parts.append(f"![Speed-ups on {device}]({picture})\n")
        parts.append(tables.as_markdown(rows, tables.SECTIONS if place == 0 else [tables.TARGETS]) + "\n")
    (docs / "results.md").write_text("\n".join(parts), encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "runs", nargs="*", type=Path, help="files from pytest's --results or --benchmark-json"
    )
    parser.add_argument("--print-only", action="store_true", help="write no file")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds benchmarks/ and docs/")
    options = parser.parse_args(arguments)
    folder, rows = options.root / "benchmarks" / "results", []
    for path in options.runs:
        try:
            rows += read_run(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not the JSON of a benchmark run: {error!r}")
    shown = merged(
        rows if options.runs else [row for path in folder.glob("*.jsonl") for row in _stored(path)]
    )
    if not shown:
        parser.error("there are no timed cases to report")
    for device in dict.fromkeys(row["device"] for row in shown):
        print(device)
        print(tables.as_text([row for row in shown if row["device"] == device]))
    if not options.print_only:
        # A ratio comes from one run, so a case that ran without some peers cannot replace a whole one.
        whole = [row for row in rows if not row.get("partial")]
        if len(whole) < len(rows):
            print(f"Not kept: {len(rows) - len(whole)} cases that ran without some of their peers.")
        keep(whole, folder)
        write_page(folder, options.root / "docs")


if __name__ == "__main__":
    main()
