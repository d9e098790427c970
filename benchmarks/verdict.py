"""From a case's measurements to ratios, and whether each of its targets is met."""

from dataclasses import dataclass, field

OURS = "fastfm"
NAIVE = "naive"  # shown beside the others, but never the best peer
ZEROING = "zeroing"  # no contender: the part of each one's time that clears a dense table gradient
OUR_ZEROING = "our zeroing"  # the same for ours, where it has a cheaper way
ZEROINGS = (ZEROING, OUR_ZEROING)
CLOCKS = ("call", "graph")
NEAR_FLOOR = 0.7  # this share of the floor's speed meets any speed target
RESOLUTION = 0.05  # a difference of two medians is not trusted below this share of the larger


@dataclass
class Verdict:
    best: dict = field(default_factory=dict)  # the fastest peer's name, by clock
    speedup: dict = field(default_factory=dict)  # over that peer, by clock
    floor_share: dict = field(default_factory=dict)
    over_naive: float | None = None
    memory_ratio: float | None = None  # our activation memory over the best peer's
    met: dict = field(default_factory=dict)  # by what was demanded


def judge(row):
    figures, floor, verdict = row["contenders"], row.get("floor"), Verdict()
    ours = figures[OURS]
    peers = row.get("peers") or figures.keys() - {OURS, NAIVE, *ZEROINGS}

    def net(name, clock):
        zeroing = figures.get(OUR_ZEROING if name == OURS and OUR_ZEROING in figures else ZEROING, {})
        # On a GPU only the device's share comes off: a call's launch and wait are no part of zeroing.
        total, off = figures[name][clock], zeroing.get("graph", zeroing.get("call", 0))
        return max(total - off, total * RESOLUTION, min(floor or 0, total))

    for clock in CLOCKS:
        timed = sorted(name for name in peers if clock in figures.get(name, {}))
        if clock in ours and floor:
            verdict.floor_share[clock] = floor / net(OURS, clock)
        if clock in ours and timed:
            best = verdict.best[clock] = min(timed, key=lambda name: figures[name][clock])
            verdict.speedup[clock] = net(best, clock) / net(OURS, clock)
            if row.get("target"):
                near_floor = verdict.floor_share.get(clock, 0) >= NEAR_FLOOR
                verdict.met[clock] = verdict.speedup[clock] >= row["target"] or near_floor
        elif timed and row.get("target"):  # a peer can be captured and ours cannot
            verdict.met[clock] = False
    if "call" in figures.get(NAIVE, {}):
        verdict.over_naive = net(NAIVE, "call") / net(OURS, "call")
        if row.get("naive_target"):
            verdict.met["naive"] = verdict.over_naive >= row["naive_target"]
    theirs = figures.get(verdict.best.get("graph", verdict.best.get("call")), {}).get("activation")
    if theirs and "activation" in ours:
        verdict.memory_ratio = ours["activation"] / theirs
        if row.get("memory_target"):
            verdict.met["memory"] = verdict.memory_ratio <= row["memory_target"]
    if row.get("lag_limit") and "call" in figures.get("eager", {}):
        verdict.met["lag"] = ours["call"] - figures["eager"]["call"] <= row["lag_limit"]
    return verdict
