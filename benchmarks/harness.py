"""Measuring named zero-argument contenders against each other. Tests reach it through `compare`."""

import contextlib
import functools
import gc
import statistics
import time

import torch

from benchmarks.graphs import capture, time_on_device
from benchmarks.memory import measure_memory
from benchmarks.verdict import NAIVE, OURS
from benchmarks.workloads import DEVICE, ON_GPU
from fastfm.selfcheck.trial import synchronize, time_call

ROUNDS = 9
MOST_SAMPLES = 300 * ROUNDS


@functools.cache
def _side_stream():
    return torch.cuda.Stream()


@contextlib.contextmanager
def _one_stream():
    """Autograd and cuBLAS remember streams, so all calls run on the one that graphs are captured on."""
    synchronize()
    with torch.cuda.stream(_side_stream()) if ON_GPU else contextlib.nullcontext():
        yield
    synchronize()


def time_replay(graph, calls):
    return time_on_device(graph.replay) / calls


class Series:
    """One clock's samples, spread over the rounds: several a round if quick, a few in all if slow."""

    def __init__(self, clock, seconds):
        self.clock, self.samples = clock, []
        cost = time_call(lambda: self.samples.append(clock()))
        self.count = min(
            max(int(seconds / cost), ROUNDS if cost < 0.1 else 5 if cost < 0.5 else 3), MOST_SAMPLES
        )
        self.medians = []  # of each round

    def play(self, round_number):
        start = len(self.samples) if round_number else 0
        while len(self.samples) * ROUNDS < self.count * (round_number + 1):
            self.samples.append(self.clock())
        if self.samples[start:]:
            self.medians.append(statistics.median(self.samples[start:]))

    def noise(self):
        """The median's uncertainty, as a share of it: a box plot's notch over the rounds."""
        low, middle, high = statistics.quantiles(self.medians, method="inclusive")
        return 1.58 * (high - low) / len(self.medians) ** 0.5 / middle


class Contest:
    """`results[name]` gathers each contender's figures, and the reason for any that is missing."""

    def __init__(self, contenders):
        self.contenders = dict(contenders)
        self.results = {name: {} for name in contenders}

    @contextlib.contextmanager
    def _noting(self, name, key):
        try:
            yield
        except Exception as error:
            if name == OURS and key == "error":
                raise
            self.results[name][key] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

    def first_calls(self, check=None):
        """Call each once. `check(ours, theirs)` raises where two results disagree."""
        ours = None
        with _one_stream():
            for name in sorted(self.contenders, key=lambda name: name != OURS):
                theirs = None
                with self._noting(name, "error"):
                    start = time.perf_counter()
                    theirs = self.contenders[name]()
                    synchronize()
                    self.results[name]["first_call"] = time.perf_counter() - start
                if "error" in self.results[name]:
                    del self.contenders[name]
                elif name == OURS:
                    ours = theirs
                elif check and OURS in self.contenders:
                    try:
                        check(ours, theirs)
                    except AssertionError as error:
                        raise AssertionError(f"{OURS} and {name} disagree: {error}") from None

    def measure(self, benchmark, seconds, graphs=True, memory=True):
        """Give each contender about `seconds` on each clock, taking turns, and keep the medians."""
        with _one_stream():
            for name, contender in self.contenders.items():
                if memory and name != NAIVE:
                    with self._noting(name, "no_memory"):
                        self.results[name].update(measure_memory(contender, DEVICE))
            synchronize()
            calls = {
                name: Series(functools.partial(time_call, contender), seconds)
                for name, contender in self.contenders.items()
            }
            self._interleave("call", calls)
            self._tell(benchmark, calls)
            if graphs and ON_GPU:
                self._interleave("graph", self._replays(seconds))

    def _replays(self, seconds):
        torch.cuda.empty_cache()  # a capture cannot take back cached memory
        series = {}
        for name, contender in self.contenders.items():
            if name == NAIVE:  # it waits for the device to check ids
                continue
            with self._noting(name, "no_graph"):
                # Every input, and enough calls to hide the graph's own start. A slow call needs neither.
                calls = max(getattr(contender, "period", 1), 8) if self.results[name]["call"] < 2e-3 else 1
                graph = capture(contender, calls)
                graph.replay()  # the first replay uploads the graph
                synchronize()
                series[name] = Series(functools.partial(time_replay, graph, calls), seconds / 2)
        return series

    def _interleave(self, clock, series):
        gc.disable()
        try:
            for round_number in range(ROUNDS):
                for each in series.values():
                    each.play(round_number)
        finally:
            gc.enable()
        for name, each in series.items():
            self.results[name][clock] = statistics.median(each.samples)
            self.results[name][f"{clock}_noise"] = each.noise()

    @staticmethod
    def _tell(benchmark, calls):
        """pytest-benchmark cannot take turns, so it times ours alone, for its table and its comparisons."""
        first = calls.get(OURS) or next(iter(calls.values()))
        benchmark.pedantic(first.clock, rounds=max(first.count // ROUNDS, 1))
