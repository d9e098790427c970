"""The `compare` fixture and its options.

Under `--benchmark-disable` or `-n`, each contender is only called once and checked. That fills the
compilers' disk caches, in parallel, for a timed run afterwards.
"""

import gc
from pathlib import Path

import pytest
import torch

from benchmarks.harness import OURS, ZEROING, Contest
from benchmarks.journal import append_row, this_machine
from benchmarks.workloads import ON_GPU


def pytest_addoption(parser):
    group = parser.getgroup("fastfm benchmarks")
    group.addoption("--contenders", help="comma-separated names to run, such as fastfm,eager; default: all")
    group.addoption(
        "--seconds", type=float, default=0.05 if ON_GPU else 0.3, help="timing budget per contender and case"
    )
    group.addoption("--results", type=Path, help="JSON file for benchmarks.report, added to after each case")


def pytest_configure(config):
    config.addinivalue_line("markers", "untuned: a shape that nothing was tuned to")


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    torch.compiler.reset()  # past its recompile limit, dynamo would run a compiled peer eagerly
    yield
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()


class Compare:
    def __init__(self, request, benchmark):
        self.request, self.benchmark = request, benchmark

    def wants(self, name):
        """Whether `--contenders` lets `name` run; ask before building a costly one."""
        chosen = self.request.config.getoption("contenders")
        return chosen is None or name in chosen.split(",")

    def __call__(
        self,
        contenders,
        *,
        work,
        workload,
        mode="step",
        check=None,
        target=None,
        graphs=True,
        memory=True,
        zeroing=None,
        **facts,
    ):
        """Check, time and record one case, once a test. Returns each contender's figures by name.

        Args:
            contenders: zero-argument functions by name. "fastfm" is ours, "naive" is shown but not
                judged against, and all others are peers. A peer that raises is recorded and left out.
            work, workload, mode: the row's labels in the report, such as "fm", "criteo4k", "forward".
            check: `check(ours, theirs)` raises AssertionError if the results of the first calls disagree.
            target: how many times faster than the best peer ours should be on this device.
            graphs: on a GPU, also time replays of a CUDA graph. Contenders must keep no autograd graph
                between calls, and should set gradients to None before each backward pass.
            memory: also measure the peak memory of one call.
            zeroing: a function whose time is taken off both sides for the verdict.
            facts: kept with the row. The report reads `peers` (the names that the target is against),
                `naive_target`, `memory_target` (a share of the best peer's) and `floor` (seconds).
        """
        chosen = {name: contender for name, contender in contenders.items() if self.wants(name)}
        if not chosen:
            pytest.skip("no contender is selected")
        contest = Contest(chosen | ({ZEROING: zeroing} if zeroing else {}))
        contest.first_calls(check)
        if self.benchmark.disabled:
            self.benchmark(lambda: None)  # or it warns of being unused
            return contest.results
        option = self.request.config.getoption
        contest.measure(self.benchmark, option("seconds"), graphs, memory)
        row = dict(work=work, workload=workload, mode=mode, target=target, **facts)
        row |= dict(case=self.request.node.name, machine=this_machine(), contenders=contest.results)
        self.benchmark.extra_info.update(row)
        if option("results") and OURS in chosen:
            append_row(option("results"), row)
        return contest.results


@pytest.fixture
def compare(request, benchmark):
    return Compare(request, benchmark)
