"""Print the seconds of an op's first forward and backward pass in a process, on the default backend.

That covers importing the backend, and compiling its kernels or loading them from the disk cache.
"""

import argparse
from dataclasses import replace

from benchmarks.workloads import TINY_TABLE
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.trial import Trial, time_call

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("op", choices=TASKS)
    op = parser.parse_args().op
    trial = Trial(op, replace(TINY_TABLE, batch=8 if op == "ccpm_wide" else 1024))
    given = trial.new_input()
    one = TINY_TABLE.normal(1)
    (2 * one).backward(one.detach())  # autograd's own first call imports much of torch
    print(time_call(lambda: trial.passes(trial.ours)(given)))
