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

collect_ignore = ["tests"]  # the harness's own tests run with the library's
DEVICE_LOST = 70  # the exit status on which gpu.sh starts a new process


def pytest_addoption(parser):
    group = parser.getgroup("fastfm benchmarks")
    group.addoption("--contenders", help="comma-separated names to run, such as fastfm,eager; default: all")
    group.addoption(
        "--seconds", type=float, default=0.05 if ON_GPU else 0.2, help="timing budget per contender and case"
    )
    group.addoption("--results", type=Path, help="JSON file for benchmarks.report, added to after each case")
    group.addoption(
        "--slow", action="store_true", help="on a CPU, also run the cases marked slow, and the naive forms"
    )
    group.addoption("--resume", action="store_true", help="skip the cases that --results has seen start")


def pytest_configure(config):
    config.addinivalue_line("markers", "untuned: a shape that nothing was tuned to")
    config.addinivalue_line("markers", "target: judged against a target or a limit; these run first")
    config.addinivalue_line("markers", "slow: runs on a CPU only with --slow")


def pytest_collection_modifyitems(config, items):
    """A run that is cut short has done the cases that matter most."""
    if not (ON_GPU or config.getoption("slow", False)):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow_case(item)])
        items[:] = [item for item in items if not _is_slow_case(item)]
    items.sort(key=lambda item: (not item.get_closest_marker("target"), item.path.name != "test_ops.py"))


def _is_slow_case(item):
    return "compare" in item.fixturenames and item.get_closest_marker("slow")


@pytest.fixture(scope="session")
def journal(pytestconfig):
    path = pytestconfig.getoption("results")
    return Journal(path) if path and not hasattr(pytestconfig, "workerinput") else None


@pytest.fixture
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

    def wants(self, name):
        """Whether `--contenders` lets `name` run; ask before building a costly one."""
        listed = self.request.config.getoption("contenders")
        if listed is not None and name not in listed.split(","):
            self.left_out.add(name)
        return name not in self.left_out

    def __call__(self, contenders, *, check=None, checking=None, graphs=True, memory=True, **facts):
        """Check, time and record one case, once a test. Returns each contender's figures by name.

        Args:
            contenders: zero-argument functions by name. "fastfm" is ours, "naive" is shown but not
                judged against, and all others are peers. A peer that raises is recorded and left out.
            check: `check(ours, theirs)` raises AssertionError if the results of the first calls disagree.
            checking: makes a context for the checked calls. Each contender then runs once outside it.
            graphs: on a GPU, also time replays of a CUDA graph. Contenders must keep no autograd graph
                between calls, and should set gradients to None before each backward pass.
            memory: also measure the peak memory of one call.
            facts: as for `record`.
        """
        chosen = {name: contender for name, contender in contenders.items() if self.wants(name)}
        if not chosen:
            pytest.skip("no contender is selected")
        contest = Contest(chosen)
        if checking:
            with checking():
                contest.first_calls(check)
        contest.first_calls(None if checking else check)
        if self.timing:
            contest.measure(self.benchmark, self.request.config.getoption("seconds"), graphs, memory)
            self.record(contest.results, **facts)
        else:
            self.benchmark(lambda: None)  # or it warns of being unused
        return contest.results

    def record(self, figures, *, section, work, workload, mode, **facts):
        """Keep a row, from each contender's figures by name.

        Args:
            section: the table of the results page that shows it.
            work, workload, mode: its labels, such as "fm", "criteo4k", "forward".
            facts: the report reads `target` (times faster than the best peer), `peak_target` and
                `activation_target` (shares of that peer's memory), `growth_limit` (a factor), and in
                seconds `lag_limit` (behind eager PyTorch), `time_limit` and `floor`.
        """
        row = dict(section=section, work=work, workload=workload, mode=mode, **facts)
        row |= dict(device=device_name(DEVICE), versions=versions(), contenders=figures)
        if self.left_out - {NAIVE}:
            row["partial"] = True
        self.benchmark.extra_info.update(row)
        if self.journal:
            self.journal.record(row)


@pytest.fixture
def compare(request, benchmark, journal, clean_slate):
    return Compare(request, benchmark, journal)
