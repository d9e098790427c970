"""A run's rows on disk, in the shape of pytest-benchmark's JSON but safe against a killed run."""

import functools
import json

import torch

from benchmarks.workloads import DEVICE
from fastfm.selfcheck.machine import device_name, versions


@functools.cache
def this_machine():
    name = device_name(DEVICE)
    if DEVICE.type == "cpu":
        name += f", {torch.get_num_threads()} threads"
    return {"device": name, "versions": versions()}


def read_rows(path):
    """The rows of a `--results` or `--benchmark-json` file."""
    return [
        entry["extra_info"] for entry in json.loads(path.read_text())["benchmarks"] if entry["extra_info"]
    ]


def append_row(path, row):
    rows = [*(read_rows(path) if path.exists() else []), row]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"benchmarks": [{"extra_info": each} for each in rows]}))
    draft.replace(path)
