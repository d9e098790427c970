"""From a case's measurements to ratios, and whether each of its targets is met."""

import math
from dataclasses import dataclass, field

OURS = "fastfm"
NAIVE = "naive"  # shown beside the others, but never the best peer
QUARTER = "fastfm on a quarter"  # of the work, to measure growth against
CLOCKS = ("call", "graph")
NEAR_FLOOR = 0.7  # this share of the floor's speed meets any speed target
LEAST_NOISE = 0.05  # a ratio of two medians is never trusted more finely


@dataclass
class Verdict:
    best: dict = field(default_factory=dict)  # the fastest peer's name, by clock
    speedup: dict = field(default_factory=dict)  # over that peer, by clock
    ties: set = field(default_factory=set)  # the clocks whose speed-up is within the noise of 1
    floor_share: dict = field(default_factory=dict)
    over_naive: float | None = None
    memory: dict = field(default_factory=dict)  # (ours, the best peer's) by "peak" and "activation"
    lag: float | None = None  # seconds behind eager PyTorch
    growth: dict = field(default_factory=dict)  # by "call" and "peak", for four times the work
    met: dict = field(default_factory=dict)  # by what was demanded


def judge(row):
    verdict = Verdict()
    for part in (_judge_speed, _judge_memory, _judge_limits):
        part(row, row["contenders"], verdict)
    return verdict


def _judge_speed(row, figures, verdict):
    ours = figures[OURS]
    for clock in CLOCKS:
        timed = sorted(name for name in figures.keys() - {OURS, NAIVE, QUARTER} if clock in figures[name])
        if clock in ours and row.get("floor"):
            verdict.floor_share[clock] = row["floor"] / ours[clock]
        if clock in ours and timed:
            best = verdict.best[clock] = min(timed, key=lambda name: figures[name][clock])
            speedup = verdict.speedup[clock] = figures[best][clock] / ours[clock]
            noise = math.hypot(*(figures[name].get(f"{clock}_noise", 0) for name in (OURS, best)))
            if abs(math.log(speedup)) <= math.log1p(max(noise, LEAST_NOISE)):
                verdict.ties.add(clock)
            if row.get("target"):
                near_floor = verdict.floor_share.get(clock, 0) >= NEAR_FLOOR
                verdict.met[clock] = speedup >= row["target"] or near_floor
        elif timed and row.get("target"):  # a peer can be captured and ours cannot
            verdict.met[clock] = False
    if "call" in figures.get(NAIVE, {}):
        verdict.over_naive = figures[NAIVE]["call"] / ours["call"]


def _judge_memory(row, figures, verdict):
    best = figures.get(verdict.best.get("graph", verdict.best.get("call")), {})
    for kind in ("peak", "activation"):
        if kind in best and kind in figures[OURS]:
            ours, theirs = verdict.memory[kind] = figures[OURS][kind], best[kind]
            if share := row.get(f"{kind}_target"):
                verdict.met[kind] = ours <= share * theirs * 1.005  # the count includes a few Python objects


def _judge_limits(row, figures, verdict):
    ours = figures[OURS]
    if row.get("lag_limit") and "call" in figures.get("eager", {}):
        verdict.lag = ours["call"] - figures["eager"]["call"]
        verdict.met["lag"] = verdict.lag <= row["lag_limit"]
    if row.get("time_limit"):
        verdict.met["time"] = ours["call"] <= row["time_limit"]
    if "call" in (quarter := figures.get(QUARTER, {})):
        verdict.growth = {key: ours[key] / quarter[key] for key in ("call", "peak") if quarter.get(key)}
        verdict.met["growth"] = max(verdict.growth.values()) <= row["growth_limit"]
