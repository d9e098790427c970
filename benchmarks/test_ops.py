"""Each op beside its naive form, plain PyTorch and torch.compile.

A case's id is op-workload-source-mode. To tell fm from ffm and fwfm, select it with `-k '[fm-'`.
"""

from typing import NamedTuple

import pytest

import fastfm
from benchmarks.floor import floor_seconds
from benchmarks.harness import rotating
from benchmarks.verdict import NAIVE, OUR_ZEROING, OURS, ZEROING
from benchmarks.workloads import CCPM_WIDE, EXTREME_IDS, ON_GPU, UNTUNED, WORKLOADS
from fastfm.gradients.tables import zeroed_rows
from fastfm.selfcheck.trial import Trial, exact_convolutions

BY_NAME = {**WORKLOADS, **EXTREME_IDS, **UNTUNED, CCPM_WIDE.name: CCPM_WIDE}
CRITEO = ("small", "criteo4k", "criteo64k")
MODES = {"both": "forward + backward", "forward": "forward", "compiled": "forward + backward, compiled"}
BARS = (*CRITEO, "avazu", "frappe")


class Plan(NamedTuple):
    workloads: tuple[str, ...]
    gpu_target: float  # times faster than the best peer, forward plus backward
    cpu_target: float  # times faster than eager PyTorch
    memory_target: float | None = None  # of the best peer's activation memory, on a GPU
    sources: tuple[str, ...] = ("lookup", "dense")  # the targets are for the first


PLANS = {
    "fm": Plan((*BARS, "dlrm", *EXTREME_IDS, *UNTUNED), 3, 1.2),
    "bi_interaction": Plan(BARS, 3, 1.2),
    "pairwise_dot": Plan((*BARS, "dlrm", *UNTUNED), 2, 1.2),
    "fwfm": Plan(BARS, 2, 1.2),
    "ffm": Plan((*BARS, *EXTREME_IDS, *UNTUNED), 4, 2, 0.1),
    "ccpm_narrow": Plan((*CRITEO, *UNTUNED), 20, 4, 0.25),
    "ccpm_wide": Plan(("bars",), 5, 1.5, 0.5),
    "kmax_pool": Plan(CRITEO, 10, 2, sources=("dense",)),
    "per_field": Plan((*BARS, "dlrm"), 3, 1, sources=("lookup",)),
}
# Forward alone and dense input run on these; the other workloads run only the case that has the target.
EVERY_FORM = ("criteo4k", "bars", "criteo64k") if ON_GPU else ("criteo4k",)
LARGE = {"ffm": ("criteo64k", "avazu", "tenfold"), "ccpm_narrow": ("criteo64k", "tenfold")}
NAIVE_BYTES = 8e9 if ON_GPU else 1e9  # its peak is about four times this


def is_main(op, source, mode):
    return (source, mode) == (PLANS[op].sources[0], "both")


def marks(op, name, source):
    """Cases of one xdist group run one after another, so that a parallel warm-up fits in 80 GB."""
    if name in UNTUNED:
        yield pytest.mark.untuned
    if name == "bars" or (name, source) == ("dlrm", "lookup"):
        yield pytest.mark.xdist_group(name)
    elif op == "ffm" and name in LARGE[op]:
        yield pytest.mark.xdist_group("large")


CASES = [
    pytest.param(op, name, source, mode, marks=list(marks(op, name, source)))
    for op, plan in PLANS.items()
    for name in plan.workloads
    for source in plan.sources
    for mode in ("both", "forward")
    if is_main(op, source, mode) or name in EVERY_FORM or (ON_GPU and (op, name) == ("pairwise_dot", "dlrm"))
]
# Both passes again, with fastfm inside torch.compile.
CASES += [
    pytest.param(op, name, plan.sources[0], "compiled")
    for op, plan in PLANS.items()
    for name in ("small", "criteo4k")
    if name in plan.workloads
]
# A run that is cut short has done the cases that matter most.
CASES.sort(key=lambda case: (case.values[1] in UNTUNED, not is_main(case.values[0], *case.values[2:])))


def inputs_for(trial):
    """Enough different inputs that one has left the cache before it comes round again."""
    first = trial.new_input()
    count = min(max(2**27 // first.nbytes, 2), 32 if ON_GPU else 8)
    return [first, *(trial.new_input(seed) for seed in range(1, count))]


def implementations(trial, compare, main, compiled):
    workload, gathers = trial.workload, trial.source == "lookup"
    chosen = {OURS: trial.through(fastfm, compiled=compiled), "eager": trial.peer()}
    if gathers and trial.backward and not workload.sparse and not trial.task.selects:
        chosen["index_select"] = trial.peer(index_select=True)
    # A CPU's targets are against eager PyTorch, and compiling every case there would take half an hour.
    compiles = ON_GPU or compiled or compare.names("compiled")
    only_sparse_gathers = trial.op == "per_field" and workload.sparse and trial.backward
    if compiles and not only_sparse_gathers:
        chosen["compiled"] = trial.peer(compiled=True)
    fits = workload.batch * trial.task.naive_size * workload.dtype.itemsize <= NAIVE_BYTES
    wanted = compare.timing and (ON_GPU or (main and workload.name not in UNTUNED))
    if fits and wanted and not (gathers and workload.sparse):
        chosen[NAIVE] = trial.through(fastfm.reference)
    return chosen


def zeroings(trial, ids):
    """Clearing the table's gradient, as PyTorch does it and, on a CPU, as fastfm does."""
    table, rows = trial.tables[0].detach(), sum(trial.table_rows)
    if ON_GPU:
        return {ZEROING: lambda: table.new_zeros(rows, trial.width)}
    # fastfm leaves a large gradient to the system, which clears only the pages that the batch touches.
    per_page = 4096 // 4
    pages = (trial.rows_of(ids) * trial.width // per_page).unique() * per_page
    return {
        ZEROING: lambda: table.new_zeros(rows, trial.width),
        OUR_ZEROING: lambda: zeroed_rows(table, rows).view(-1).index_fill_(0, pages, 0),
    }


def targets(op, name, main):
    """At `small` and on untuned shapes the only demand is not to fall behind eager PyTorch."""
    plan = PLANS[op]
    if name == "small" or name in UNTUNED:
        return {"lag_limit": 50e-6}
    if not main:
        return {"target": 2} if ON_GPU else {"lag_limit": 50e-6}
    goals = {"target": plan.gpu_target if ON_GPU else plan.cpu_target}
    if op in ("fm", "bi_interaction"):
        goals["naive_target"] = 20 if ON_GPU else 15
    if ON_GPU and plan.memory_target:
        goals["memory_target"] = plan.memory_target
    return goals


@pytest.mark.parametrize(("op", "name", "source", "mode"), CASES)
def test_op(compare, pytestconfig, op, name, source, mode):
    if name in LARGE.get(op, ()) and not (ON_GPU or pytestconfig.getoption("slow")):
        pytest.skip("takes a minute or more on a CPU: pass --slow")
    trial = Trial(op, BY_NAME[name], source, backward=mode != "forward")
    inputs, main = inputs_for(trial), is_main(op, source, mode)
    chosen = implementations(trial, compare, main, mode == "compiled")
    facts = {} if mode == "compiled" else targets(op, name, main)
    if not ON_GPU and mode != "compiled":
        facts["peers"] = ["eager", "index_select"]
    if ON_GPU and compare.timing:
        facts["floor"] = floor_seconds(trial, inputs[0], chosen[OURS](inputs[0])[0].nbytes)

    compare(
        {contender: rotating(function, inputs) for contender, function in chosen.items()},
        work=op,
        workload=name,
        mode=f"{source}, {MODES[mode]}",
        check=trial.check,
        checking=exact_convolutions if op.startswith("ccpm") and ON_GPU else None,
        zeroing=zeroings(trial, inputs[0])
        if trial.tables and trial.backward and not trial.workload.sparse
        else None,
        **facts,
    )
