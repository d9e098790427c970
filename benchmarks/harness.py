"""Measuring named zero-argument contenders against each other. Tests reach it through `compare`."""

import contextlib
import functools
import gc
import itertools
import statistics
import time

import torch

from benchmarks.graphs import capture
from benchmarks.memory import measure_memory
from benchmarks.workloads import DEVICE, ON_GPU

OURS = "fastfm"
NAIVE = "naive"  # shown beside the others, but never the best peer
ZEROING = "zeroing"  # no contender: the part of each one's time that clears a dense table gradient
ROUNDS = 9
FEWEST_ROUNDS = 3

synchronize = torch.cuda.synchronize if ON_GPU else lambda: None


def rotating(function, inputs):
    """A contender that calls `function` with each of `inputs` in turn, so that caches do not flatter it."""
    turns = itertools.cycle(inputs)

    def contender():
        return function(next(turns))

    contender.period = len(inputs)
    return contender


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


def time_call(function):
    """Seconds from calling `function` on an idle device until the device is idle again."""
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def time_replay(graph, calls):
    """Device seconds for each of the `calls` calls in `graph`."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000)  # cycles: the host gets ahead, so the launch is not timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


class Series:
    """One clock's samples, spread over the rounds: several a round if quick, a few in all if slow."""

    def __init__(self, clock, seconds):
        self.clock, self.samples = clock, []
        affordable = int(seconds / time_call(clock))
        self.count = min(max(affordable, FEWEST_ROUNDS), 30 * ROUNDS)

    def play(self, round_number):
        while len(self.samples) * ROUNDS < self.count * (round_number + 1):
            self.samples.append(self.clock())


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
                elif check and OURS in self.contenders and name != ZEROING:
                    try:
                        check(ours, theirs)
                    except AssertionError as error:
                        raise AssertionError(f"{OURS} and {name} disagree: {error}") from None

    def measure(self, benchmark, seconds, graphs=True, memory=True):
        """Give each contender about `seconds` on each clock, taking turns, and keep the medians."""
        with _one_stream():
            for name, contender in self.contenders.items():
                if memory and name != ZEROING:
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
            with self._noting(name, "no_graph"):
                # Whole turns of the inputs, and enough calls to hide the graph's own start.
                period = getattr(contender, "period", 1)
                calls = period * (-(-8 // period) if self.results[name]["call"] < 2e-3 else 1)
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

    @staticmethod
    def _tell(benchmark, calls):
        """pytest-benchmark cannot interleave, so it times only the first contender, for its own table."""
        first = calls.get(OURS) or next(iter(calls.values()))
        benchmark.pedantic(first.clock, rounds=max(first.count // ROUNDS, 1))
