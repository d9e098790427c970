"""The `compare` fixture and its options.

Under `--benchmark-disable` or `-n`, each contender is only called once and checked. That fills the
compilers' disk caches, in parallel, for a timed run afterwards.
"""

import gc
from pathlib import Path

import pytest
import torch

from benchmarks.harness import Contest
from benchmarks.journal import Journal
from benchmarks.verdict import NAIVE
from benchmarks.workloads import DEVICE, ON_GPU
from fastfm.selfcheck.machine import device_name, versions

DEVICE_LOST = 70  # the exit status on which gpu.sh starts a new process


def pytest_addoption(parser):
    group = parser.getgroup("fastfm benchmarks")
    group.addoption("--contenders", help="comma-separated names to run, such as fastfm,eager; default: all")
    group.addoption(
        "--seconds", type=float, default=0.05 if ON_GPU else 0.2, help="timing budget per contender and case"
    )
    group.addoption("--results", type=Path, help="JSON file for benchmarks.report, added to after each case")

    group.addoption("--slow", action="store_true", help="on a CPU, also run cases of a minute or more each")
    group.addoption("--resume", action="store_true", help="skip the cases that --results has seen start")


def pytest_configure(config):
    config.addinivalue_line("markers", "untuned: a shape that nothing was tuned to")


@pytest.fixture(scope="session")
def journal(pytestconfig):
    path = pytestconfig.getoption("results")
    return Journal(path) if path and not hasattr(pytestconfig, "workerinput") else None


@pytest.fixture(autouse=True)
def clean_slate(request, journal):
    if journal:
        if request.config.getoption("resume") and journal.has_started(request.node.nodeid):
            pytest.skip("started before")
        journal.start(request.node.nodeid)
    torch.manual_seed(0)
    yield
    torch.compiler.reset()  # past its recompile limit, dynamo would run a compiled peer eagerly
    gc.collect()
    if ON_GPU:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            if not hasattr(request.config, "workerinput"):  # under -n, that would stop every worker
                pytest.exit(f"{request.node.name} left the device unusable: {error}", DEVICE_LOST)
            raise
        torch.cuda.empty_cache()


class Compare:
    def __init__(self, request, benchmark, journal):
        self.request, self.benchmark, self.journal = request, benchmark, journal
        self.timing, self.left_out = not benchmark.disabled, set()

    def names(self, name):
        """Whether `--contenders` lists `name`."""
        return name in (self.request.config.getoption("contenders") or "").split(",")

    def wants(self, name):
        """Whether `--contenders` lets `name` run; ask before building a costly one."""
        if self.request.config.getoption("contenders") is not None and not self.names(name):
            self.left_out.add(name)
        return name not in self.left_out

    def __call__(
        self,
        contenders,
        *,
        work,
        workload,
        mode="step",
        check=None,
        checking=None,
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
            checking: makes a context for the checked calls. Each contender then runs once outside it.
            target: how many times faster than the best peer ours should be on this device.
            graphs: on a GPU, also time replays of a CUDA graph. Contenders must keep no autograd graph
                between calls, and should set gradients to None before each backward pass.
            memory: also measure the peak memory of one call.
            zeroing: functions whose time the verdict takes off: "zeroing" from every contender, or
                "our zeroing", if given, from ours instead.
            facts: kept with the row. The report reads `peers` (the names that the target is against),
                `naive_target`, `memory_target` (a share of the best peer's) `lag_limit` (seconds that a call
                may take longer than eager's) and `floor` (seconds).
        """
        chosen = {name: contender for name, contender in contenders.items() if self.wants(name)}
        if not chosen:
            pytest.skip("no contender is selected")
        contest = Contest(chosen | (zeroing or {}))
        if checking:
            with checking():
                contest.first_calls(check)
        contest.first_calls(None if checking else check)
        if not self.timing:
            self.benchmark(lambda: None)  # or it warns of being unused
            return contest.results
        contest.measure(self.benchmark, self.request.config.getoption("seconds"), graphs, memory)
        row = dict(work=work, workload=workload, mode=mode, target=target, **facts)
        row |= dict(device=device_name(DEVICE), versions=versions(), contenders=contest.results)
        if self.left_out - {NAIVE}:
            row["partial"] = True
        self.benchmark.extra_info.update(row)
        if self.journal:
            self.journal.record(row)
        return contest.results


@pytest.fixture
def compare(request, benchmark, journal):
    return Compare(request, benchmark, journal)
