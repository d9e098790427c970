"""The checks before a model or a step is timed pass rounding, and catch small faults."""

from dataclasses import replace

import pytest
import torch

from benchmarks.models import ModelTrial
from benchmarks.steps import MOMENTS, Training
from benchmarks.workloads import TINY_TABLE
from fastfm import models
from fastfm.selfcheck.checker import assert_agree

WORKLOAD = replace(TINY_TABLE, batch=64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_only_faults_fail(ours, theirs):
    assert_agree(ours, theirs)
    for position in range(len(ours)):
        with pytest.raises(AssertionError, match="relative error"):
            assert_agree([each * 1.001 if i == position else each for i, each in enumerate(ours)], theirs)


@pytest.mark.parametrize("name", models.__all__)
def test_a_models_check(name):
    trial, ids = ModelTrial(name, WORKLOAD), WORKLOAD.ids()
    with trial.conditions(ids):
        assert_only_faults_fail(trial.passes(trial.model)(ids), trial.passes(trial.plain)(ids))
    assert trial.upstream.all()


@pytest.mark.parametrize("rule", MOMENTS)
def test_a_steps_check(rule):
    training = Training(WORKLOAD, rule)
    ours = training.ours()()
    assert_only_faults_fail(ours, training.dense_peers()["eager"]())
    assert_only_faults_fail(ours, training.sparse_peers()["eager sparse"]())


@pytest.mark.parametrize("rule", MOMENTS)
def test_a_step_with_a_gradient_of_the_wrong_size_is_caught(rule):
    training = Training(WORKLOAD, rule)
    with training.tables[0].register_hook(lambda grad: grad * 1.01):
        ours = training.ours()()
    with pytest.raises(AssertionError, match="relative error"):
        assert_agree(ours, training.dense_peers()["eager"]())
