"""Check each op against its reference on this machine, train small models, and measure the speed-ups."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

import fastfm
from fastfm.dispatch.backends import backend_for
from fastfm.selfcheck.learning import held_out_auc, small_models
from fastfm.selfcheck.machine import device_name, versions
from fastfm.selfcheck.planted import planted_clicks
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.trial import Trial, exact_convolutions, time_call
from fastfm.selfcheck.workload import CRITEO_FIELDS, DEVICE, Workload

# Criteo's fields, cut short so that zeroing the table's gradient does not hide the op.
FIELDS = tuple(min(size, 1000) for size in CRITEO_FIELDS)
WORKLOAD = Workload("check", FIELDS, dim=16, batch=4096 if DEVICE.type == "cuda" else 2048)
CLEAR_GAIN = 0.1  # in AUC, over the linear model


def _trial(op: str, batch: int) -> Trial:
    return Trial(op, replace(WORKLOAD, batch=batch), "dense" if op == "kmax_pool" else "lookup")


def check_ops(batch: int) -> list[str]:
    """Returns the ops that disagree with their reference."""
    print("\nResults and gradients against fastfm.reference")
    failed = []
    for op in TASKS:
        trial = _trial(op, batch)
        given = trial.new_input()
        try:
            with exact_convolutions():
                error = trial.check(trial.through(fastfm)(given), trial.through(fastfm.reference)(given))
            print(f"  {op:<16}ok, relative error {error:.0e}")
        except AssertionError as mismatch:
            print(f"  {op:<16}MISMATCH: {mismatch}")
            failed.append(op)
    return failed


def check_learning() -> list[str]:
    """Returns the models that do not clearly beat a linear one."""
    print("\nTest AUC on generated clicks with planted interactions")
    clicks, scores = planted_clicks(16_000), {}
    for name, model in small_models(clicks.field_sizes).items():
        scores[name] = held_out_auc(model, clicks, DEVICE)
        print(f"  {name:<16}{scores[name]:.3f}")
    baseline = scores.pop("linear")
    return [f"{name} training" for name, score in scores.items() if not score > baseline + CLEAR_GAIN]


def show_speed(batch: int) -> None:
    print(f"\nForward plus backward, {WORKLOAD.fields} fields, {WORKLOAD.rows:,} rows; medians in ms")
    print(f"  {'':<16}{'batch':>6}{'fastfm':>10}{'PyTorch':>10}{'speed-up':>10}{'over naive':>12}")
    for op in TASKS:
        trial = _trial(op, max(batch // 64, 1) if op == "ccpm_wide" and DEVICE.type == "cpu" else batch)
        given = trial.new_input()
        calls = [
            partial(f, given) for f in (trial.through(fastfm), trial.peer(), trial.through(fastfm.reference))
        ]
        # The first round compiles and warms up.
        rounds = [[time_call(call) for call in calls] for _ in range(16 if DEVICE.type == "cuda" else 4)][1:]
        ours, eager, naive = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(
            f"  {op:<16}{trial.workload.batch:>6}{ours:>10.2f}{eager:>10.2f}"
            f"{eager / ours:>9.1f}x{naive / ours:>11.1f}x"
        )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastfm", description=__doc__)
    parser.add_argument(
        "--batch", type=int, default=WORKLOAD.batch, help="of the timings (default: %(default)s)"
    )
    batch = parser.parse_args(arguments).batch
    if batch < 1:
        parser.error(f"--batch must be at least 1, got {batch}")
    torch.manual_seed(0)
    backend = backend_for(torch.empty(0, device=DEVICE))
    print(f'{versions()}\n{device_name(DEVICE)}, backend "{backend}"')
    interpreted = backend == "triton" and DEVICE.type == "cpu"
    failed = check_ops(2 if interpreted else 16)
    if interpreted:
        print("\nNo training or timing: on a CPU the kernels are only interpreted.")
    elif not failed:
        failed = check_learning()
        show_speed(batch)
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll checks passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
