"""Check each op against its reference on this machine, train small models, and measure the speed-ups."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

import fastfm
from fastfm.dispatch.backends import backend_for, is_interpreted
from fastfm.selfcheck.checker import Checker
from fastfm.selfcheck.learning import held_out_auc, small_models
from fastfm.selfcheck.machine import device_name, versions
from fastfm.selfcheck.planted import planted_clicks
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.trial import Trial, time_call
from fastfm.selfcheck.workload import CRITEO_FIELDS, DEVICE, Workload

# Criteo's fields, cut short so that zeroing the table's gradient does not hide the op.
FIELDS = tuple(min(size, 1000) for size in CRITEO_FIELDS)
WORKLOAD = Workload("check", FIELDS, dim=16, batch=4096 if DEVICE.type == "cuda" else 2048)
CLEAR_GAIN = 0.1  # in AUC, over the linear model


def _error(op: str, workload: Workload) -> float:
    trial = Trial(op, workload)
    given = trial.new_input()
    check = Checker(trial, given)
    with check.conditions():
        ours = trial.passes(trial.ours)(given)
        return check(ours, trial.passes(partial(trial.ours, ops=fastfm.reference))(given))


def check_ops(batch: int, half: bool) -> list[str]:
    """Returns the ops that disagree with their reference, in float32 or, with `half`, in bfloat16."""
    print("\nResults and gradients against fastfm.reference")
    failed, workload = [], replace(WORKLOAD, batch=batch)
    rounded = replace(workload, batch=8 * batch, dtype=torch.bfloat16)  # near-ties leave out more columns
    for op in TASKS:
        try:
            errors = f"{_error(op, workload):.0e}"
            if half and op != "ccpm_wide":  # where every column would have a near-tie in some channel
                errors += f", in bfloat16 {_error(op, rounded):.0e}"
            print(f"  {op:<16}ok, relative error {errors}")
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
    print("The peer is eager PyTorch, by the faster of F.embedding and index_select, without torch.compile.")
    print(f"  {'':<16}{'batch':>6}{'fastfm':>10}{'peer':>10}{'speed-up':>10}")
    for op in TASKS:
        size = max(batch // 32, 1) if op in ("ccpm_wide", "cin", "afm") and DEVICE.type == "cpu" else batch
        trial = Trial(op, replace(WORKLOAD, batch=size))
        given = trial.new_input()
        forwards = (trial.ours, trial.peer, partial(trial.peer, index_select=True))
        calls = [partial(trial.passes(forward), given) for forward in forwards]
        # The first round compiles and warms up.
        rounds = [[time_call(call) for call in calls] for _ in range(16 if DEVICE.type == "cuda" else 6)][1:]
        ours, *peers = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(f"  {op:<16}{size:>6}{ours:>10.2f}{min(peers):>10.2f}{min(peers) / ours:>9.1f}x")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastfm", description=__doc__)
    parser.add_argument(
        "--batch", type=int, default=WORKLOAD.batch, help="of the timings (default: %(default)s)"
    )
    batch = parser.parse_args(arguments).batch
    if batch < 1:
        parser.error(f"--batch must be at least 1, got {batch}")
    torch.manual_seed(0)
    probe = torch.empty(0, device=DEVICE)
    backend = backend_for(probe)
    print(f'{versions()}\n{device_name(DEVICE)}, backend "{backend}"')
    interpreted = is_interpreted(probe)
    failed = check_ops(2 if interpreted else 16, half=not interpreted)
    if interpreted:
        print("\nNo training or timing: on a CPU the kernels are only interpreted.")
    elif not failed:
        failed = check_learning()
        show_speed(batch)
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll checks passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
