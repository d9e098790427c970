"""Each op beside the best peer. A case's id is op-workload-mode; `-k '[fm-'` tells fm from ffm and fwfm."""

from functools import partial

import pytest
import torch

import fastfm
from benchmarks.contenders import compiled, op_peers
from benchmarks.ops import LAG_LIMITS, OPS, PASSES, compare_op
from benchmarks.tables import LIMITS, SHAPES, TARGETS
from benchmarks.verdict import NAIVE, OURS
from benchmarks.workloads import BATCHES, ON_GPU, TARGET, UNTUNED, WORKLOADS, sized_for
from fastfm.selfcheck.trial import Trial

# Times faster than the best peer, on a CPU and on a GPU.
SPEEDUPS = {
    "fm": (4, 3),
    "bi_interaction": (4, 3),
    "pairwise_dot": (3, 2),
    "fwfm": (3, 2),
    "ffm": (8, 4),
    "hofm": (None, None),
    "afm": (5, 5),
    "cin": (2, 3),
    "ccpm_narrow": (10, 20),
    "ccpm_wide": (2, 5),
    "kmax_pool": (8, 10),
    "per_field": (3, 3),
}
MODES = PASSES | {"dense": "forward + backward, from a tensor", "compiled": "forward + backward, compiled"}
TARGETED = [*((op, "both") for op in OPS), ("fm", "forward"), ("bi_interaction", "forward")]

FAMILIES = ("fm", "pairwise_dot", "ffm", "ccpm_narrow")  # one op for each kind of kernel
BY_ROW = ("fm", "bi_interaction", "pairwise_dot", "fwfm", "per_field")
NARROW = tuple(op for op in OPS if op not in BATCHES)
# By workload and mode: the ops that a CPU runs by default, and all those that --slow or a GPU runs.
OTHERS = {
    ("sparse", "both"): (OPS, OPS),
    ("criteo4k", "both"): (("fm", "pairwise_dot", "ffm"), (*BY_ROW, "ffm", "ccpm_narrow")),
    ("criteo64k", "both"): ((), NARROW),
    ("avazu", "both"): (("fm",), (*BY_ROW, "ffm")),
    ("frappe", "both"): (("fm", "afm", "cin"), (*BY_ROW, "ffm", "afm", "cin")),
    ("dlrm", "both"): (("pairwise_dot",), ("fm", "pairwise_dot", "per_field")),
    ("small", "both"): (("fm",), NARROW),
    ("uniform", "both"): (("fm",), ("fm", "ffm")),
    ("equal", "both"): (("fm",), ("fm", "ffm")),
    (TARGET.name, "forward"): ((), tuple(op for op in OPS if (op, "forward") not in TARGETED)),
    (TARGET.name, "dense"): (("fm",), ("fm", "pairwise_dot", "fwfm", "ffm", "ccpm_narrow")),
    (TARGET.name, "compiled"): (("fm",), OPS),
    **{(name, "both"): (("fm",) if name in ("int32", "tenfold") else FAMILIES, FAMILIES) for name in UNTUNED},
}


def case(op, name, mode, *marks):
    """Cases of one xdist group run one after another, so that a parallel warm-up fits in 80 GB."""
    if name in UNTUNED:
        marks += (pytest.mark.untuned,)
    if op == "ccpm_wide" or name == "dlrm":
        marks += (pytest.mark.xdist_group("dlrm" if name == "dlrm" else op),)
    elif op == "ffm" and name in ("criteo64k", "avazu", "tenfold"):
        marks += (pytest.mark.xdist_group("large"),)
    return pytest.param(op, name, mode, marks=marks)


CASES = [case(op, TARGET.name, mode, pytest.mark.target) for op, mode in TARGETED] + [
    case(op, name, mode, *([] if op in usual else [pytest.mark.slow]))
    for (name, mode), (usual, every) in OTHERS.items()
    for op in every
]


@pytest.mark.parametrize(("op", "name", "mode"), CASES)
def test_op(compare, pytestconfig, op, name, mode):
    workload = sized_for(op, WORKLOADS[name])
    source = "lookup" if workload.sparse else "dense" if mode == "dense" else None
    trial = Trial(op, workload, source, backward=mode != "forward")
    forwards = {OURS: compiled(trial.ours) if mode == "compiled" else trial.ours, **op_peers(trial)}
    if name == TARGET.name and (op, mode) in TARGETED:
        facts = dict(
            section=TARGETS,
            target=SPEEDUPS[op][ON_GPU],
            activation_target=0.1 if op in ("ffm", "afm", "cin") else None,
        )
        if compare.timing and (ON_GPU or pytestconfig.getoption("slow")):
            forwards[NAIVE] = partial(trial.ours, ops=fastfm.reference)
    else:
        facts = dict(
            section=SHAPES, lag_limit=None if ON_GPU or mode == "compiled" else LAG_LIMITS[trial.backward]
        )
    compare_op(compare, trial, forwards, floor=ON_GPU, mode=MODES[mode], **facts)


@pytest.mark.target
@pytest.mark.xdist_group("ccpm_wide")
@pytest.mark.skipif(not ON_GPU, reason="only a GPU has two designs")
@pytest.mark.parametrize("precision", ["TF32", "float32"])
@pytest.mark.parametrize("mode", PASSES)
def test_wide_design(compare, monkeypatch, mode, precision):
    """`WIDE_DESIGN` against the other design, as its only peer. Below 1, the setting should change."""
    from fastfm.kernels.gpu import conv_topk  # imports Triton

    chosen = conv_topk.WIDE_DESIGN
    (other,) = {"fused", "cudnn"} - {chosen}
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", precision == "TF32")
    monkeypatch.setattr(conv_topk, "WIDE_DESIGN", chosen)  # so that it is put back
    trial = Trial("ccpm_wide", sized_for("ccpm_wide", TARGET), backward=mode == "both")

    def forward(design, given):
        conv_topk.WIDE_DESIGN = design  # and stays, for the backward
        return trial.ours(given)

    forwards = {OURS: partial(forward, chosen), other: partial(forward, other)}
    label = f"{chosen} over {other}: {PASSES[mode]}, {precision}"
    compare_op(compare, trial, forwards, section=LIMITS, mode=label, target=1)
