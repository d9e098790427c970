"""What the cases that time a single op share."""

from benchmarks.contenders import inputs_for, rotating
from benchmarks.floor import floor_seconds
from benchmarks.verdict import OURS
from fastfm.selfcheck.checker import Checker
from fastfm.selfcheck.tasks import TASKS

OPS = tuple(TASKS)
PASSES = {"both": "forward + backward", "forward": "forward"}
LAG_LIMITS = {False: 10e-6, True: 50e-6}  # seconds behind eager PyTorch on a CPU, by `backward`


def compare_op(compare, trial, forwards, floor=False, **facts):
    """Check and time `forwards`, which are functions of one of the trial's inputs."""
    inputs = inputs_for(trial)
    passes = {name: trial.passes(forward) for name, forward in forwards.items()}
    if floor and compare.timing:
        facts["floor"] = floor_seconds(trial, inputs[0], passes[OURS](inputs[0])[0].nbytes)
    checker = Checker(trial, inputs[0])
    compare(
        {name: rotating(function, inputs) for name, function in passes.items()},
        check=checker,
        checking=checker.conditions if trial.task.untied else None,
        **dict(work=trial.op, workload=trial.workload.name) | facts,
    )
