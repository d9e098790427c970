"""A factorization machine's whole training step, against torch's dense (fused) and sparse optimizers."""

from dataclasses import replace

import pytest

from benchmarks.steps import MOMENTS, Training
from benchmarks.tables import TARGETS, WHOLE
from benchmarks.verdict import OURS
from benchmarks.workloads import WORKLOADS
from fastfm.selfcheck.checker import assert_agree

LARGE = (pytest.mark.slow, pytest.mark.xdist_group("dlrm"))


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *(pytest.param("criteo4k", rule, marks=[pytest.mark.target] * (rule == "Adam")) for rule in MOMENTS),
        pytest.param("criteo64k", "Adam", marks=pytest.mark.slow),
        *(pytest.param("dlrm", rule, marks=LARGE) for rule in ("Adagrad", "Adam")),
    ],
)
def test_step(compare, name, rule):
    training = Training(WORKLOADS[name], rule)
    contenders = {OURS: training.ours(), **training.sparse_peers()}
    if (name, rule) != ("dlrm", "Adam"):  # whose dense gradient does not fit beside two moments
        contenders |= training.dense_peers()
    facts = dict(section=TARGETS, target=5) if (name, rule) == ("criteo4k", "Adam") else dict(section=WHOLE)
    compare(contenders, work="FM", workload=name, mode=f"step, {rule}", check=assert_agree, **facts)


@pytest.mark.parametrize("millions", [pytest.param(8, marks=LARGE[1]), pytest.param(33, marks=LARGE)])
def test_step_by_table_size(compare, millions):
    """Criteo's batches spread over a larger table, so that the touched rows stay as many."""
    criteo = WORKLOADS["criteo4k"]
    spread = round(millions * 10**6 / criteo.rows)
    workload = replace(criteo, vocabulary=tuple(size * spread for size in criteo.vocabulary))
    training = Training(workload, "Adam", [ids * spread for ids in criteo.batches(4)])
    results = compare(
        {OURS: training.ours(), **training.sparse_peers(), **training.dense_peers()},
        section=WHOLE,
        work="FM",
        workload=f"{millions}M rows",
        mode="step, Adam",
        check=assert_agree,
    )
    if "peak" in results.get(OURS, {}):
        assert results[OURS]["peak"] < 6 * workload.batch * workload.fields * workload.dim * 4
