"""The modules of `fastfm.models` and `fastfm.nn`, beside the same weights in plain PyTorch."""

from functools import partial

import pytest

from benchmarks.contenders import peer_forms, rotating
from benchmarks.models import ModelTrial
from benchmarks.tables import WHOLE
from benchmarks.verdict import OURS
from benchmarks.workloads import TARGET, WORKLOADS
from fastfm import models
from fastfm.selfcheck.checker import assert_agree
from fastfm.selfcheck.peers import index_select_embedding


@pytest.mark.parametrize("workload", [TARGET.name, pytest.param("small", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", models.__all__)
def test_model(compare, name, workload):
    trial, batches = ModelTrial(name, WORKLOADS[workload]), WORKLOADS[workload].batches()
    forwards = {
        OURS: trial.model,
        **peer_forms(trial.plain, partial(trial.plain, embed=index_select_embedding)),
    }
    compare(
        {contender: rotating(trial.passes(forward), batches) for contender, forward in forwards.items()},
        section=WHOLE,
        work=f"models.{name}",
        workload=workload,
        mode="forward + backward",
        check=assert_agree,
        checking=partial(trial.conditions, batches[0]),
    )
