"""What every op must keep to: its lag on small batches, the plain backend, growth, and the first call."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import fastfm
from benchmarks.contenders import inputs_for, rotating
from benchmarks.ops import LAG_LIMITS, OPS, PASSES, compare_op
from benchmarks.tables import LIMITS
from benchmarks.verdict import OURS, QUARTER
from benchmarks.workloads import BATCHES, ON_GPU, TARGET, TINY_TABLE, sized_for
from fastfm.selfcheck.trial import Trial


@pytest.mark.target
@pytest.mark.skipif(ON_GPU, reason="the limit is for a CPU")
@pytest.mark.parametrize(
    ("op", "batch", "mode"), [(op, batch, mode) for mode in PASSES for batch in (1, 32) for op in OPS]
)
def test_lag(compare, op, batch, mode):
    trial = Trial(op, replace(TINY_TABLE, name=f"lag at batch {batch}", batch=batch), backward=mode == "both")
    compare_op(
        compare,
        trial,
        {OURS: trial.ours, "eager": trial.peer},
        section=LIMITS,
        mode=PASSES[mode],
        lag_limit=LAG_LIMITS[trial.backward],
        memory=False,
    )


@pytest.mark.target
@pytest.mark.xdist_group("ccpm_wide")
@pytest.mark.parametrize("op", OPS)
def test_plain(compare, op):
    trial = Trial(op, sized_for(op, TARGET))
    with fastfm.backend("torch"):
        compare_op(
            compare,
            trial,
            {OURS: trial.ours, "eager": trial.peer},
            section=LIMITS,
            mode="plain backend: speed, peak",
            target=0.7,
            peak_target=1,
            graphs=False,
        )


@pytest.mark.target
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("axis", ["batch", "width"])
def test_growth(compare, op, axis):
    """Linear growth gives 4 and quadratic 16. The limit leaves room for outgrowing a cache."""
    small = replace(TINY_TABLE, batch=(BATCHES[op][0] // 8 if op in BATCHES else 2048) * (8 if ON_GPU else 1))
    grown = ["batch"] if axis == "batch" else ["dim", "ffm_dim"]
    large = replace(small, **{name: 4 * getattr(small, name) for name in grown})
    trials = {OURS: Trial(op, large), QUARTER: Trial(op, small)}
    compare(
        {name: rotating(trial.passes(trial.ours), inputs_for(trial)) for name, trial in trials.items()},
        section=LIMITS,
        work=op,
        workload=f"four times the {axis}",
        mode="growth: time, peak",
        growth_limit=6,
        graphs=False,
    )


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.target] if op in ("fm", "ccpm_narrow") else []) for op in OPS]
)
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_first_call(compare, tmp_path, op):
    if not compare.timing:
        pytest.skip("fills no cache that lasts")
    caches = dict(NUMBA_CACHE_DIR=str(tmp_path / "numba"), TRITON_CACHE_DIR=str(tmp_path / "triton"))
    for cache, limit in (("empty", 10), ("warm", 1)):
        seconds = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.first_call", op],
            cwd=Path(__file__).parents[1],
            env=os.environ | caches,
        )
        compare.record(
            {OURS: {"call": float(seconds)}},
            section=LIMITS,
            work=op,
            workload="first call",
            mode=f"{cache} cache",
            time_limit=limit,
        )
