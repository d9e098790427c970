"""`python -m fastfm`, and the generated data behind it."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from sklearn.metrics import roc_auc_score

import fastfm
from fastfm.__main__ import WORKLOAD, main
from fastfm.selfcheck import ties
from fastfm.selfcheck.checker import Checker
from fastfm.selfcheck.learning import auc, held_out_auc, small_models
from fastfm.selfcheck.planted import planted_clicks
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.trial import Trial
from fastfm.selfcheck.workload import Workload

TINY = Workload("tiny", (5, 40, 7, 3, 11, 9), dim=4, batch=8, ffm_dim=2, device=torch.device("cpu"))
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys("pandas sklearn scipy pytest matplotlib safetensors zoo benchmarks".split()))
runpy.run_module("fastfm", run_name="__main__")
"""


def test_runs_on_torch_and_numpy_alone():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, "--batch", "16"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert torch.__version__ in done.stdout
    assert f'backend "{"triton" if torch.cuda.is_available() else "numba"}"' in done.stdout
    assert done.stdout.count("ok, relative error") == len(TASKS)
    assert "eager PyTorch, by the faster of F.embedding and index_select" in done.stdout
    assert sum(line.endswith("x") for line in done.stdout.splitlines()) == len(TASKS)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [(lambda y: y * 1.01, "the result"), (lambda y: y.detach() + 2 * (y - y.detach()), "gradient 1")],
    ids=["result", "gradient"],
)
def test_a_mismatch_fails_the_run(monkeypatch, capsys, spoil, named):
    monkeypatch.setattr("fastfm.__main__.TASKS", ["fm", "bi_interaction"])
    monkeypatch.setattr(fastfm, "fm", lambda x: spoil(fastfm.reference.fm(x)))
    assert main([]) == 1
    printed = capsys.readouterr().out
    assert f"MISMATCH: {named}" in printed
    assert printed.endswith("FAILED: fm\n")


def test_fm_and_ccpm_clearly_beat_a_linear_model():
    clicks = planted_clicks(10_000, seed=1)
    models = small_models(clicks.field_sizes)
    scores = {name: held_out_auc(model, clicks, torch.device("cpu")) for name, model in models.items()}
    assert 0.52 < scores["linear"] < 0.65
    assert min(scores["FM"], scores["CCPM"]) > scores["linear"] + 0.2


def test_auc_counts_ties_as_half():
    scores, labels = torch.randint(5, (200,)).float(), torch.randint(2, (200,)).float()
    assert auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))


@pytest.mark.parametrize("op", TASKS)
@pytest.mark.parametrize("index_select", [False, True])
def test_peers_compute_what_the_reference_does(op, index_select):
    trial = Trial(op, TINY, "lookup")
    ids = trial.new_input()
    torch.testing.assert_close(
        trial.passes(partial(trial.peer, index_select=index_select))(ids),
        trial.passes(partial(trial.ours, ops=fastfm.reference))(ids),
        rtol=1e-4,
        atol=1e-4,
    )


def check(op, spoil, **changes):
    """Checks what `spoil` makes of our result and gradients, at Criteo's 39 fields."""
    trial = Trial(op, replace(WORKLOAD, batch=4 if op == "ccpm_wide" else 64, **changes))
    given = trial.new_input()
    checker = Checker(trial, given)
    with checker.conditions():
        ours = list(trial.passes(trial.ours)(given))
        spoil(ours)
        return checker(ours, trial.passes(trial.peer)(given))


SELECTIONS = [(op, torch.float32, 1.001) for op in ("ccpm_narrow", "ccpm_wide", "kmax_pool")]
HALVES = [
    (op, dtype, factor)
    for op in ("fm", "fwfm", "ffm", "ccpm_narrow", "kmax_pool")
    for dtype, factor in ((torch.bfloat16, 1.025), (torch.float16, 1.003))
]


@pytest.mark.parametrize(("op", "dtype", "factor"), SELECTIONS + HALVES, ids=str)
def test_the_checker_passes_rounding_and_catches_small_faults(op, dtype, factor):
    assert check(op, lambda ours: None, dtype=dtype) < factor - 1
    for position, named in [(0, "the result"), (1, "gradient 1"), (-1, "gradient")]:
        for wrong in (factor, float("nan")):
            with pytest.raises(AssertionError, match=named):
                check(op, lambda ours, at=position, by=wrong: ours[at].mul_(by), dtype=dtype)


def test_one_misplaced_gradient_of_a_selection_is_caught():
    def move_one(ours):
        ours[1][3, :, 5] = ours[1][3, :, 5].roll(1)

    with pytest.raises(AssertionError, match="gradient 1"):
        check("kmax_pool", move_one)


@pytest.mark.parametrize(
    ("order", "expected"), [("value", [True, False, False, True]), ("position", [True, True, False, True])]
)
def test_only_a_deciding_near_tie_leaves_a_column_out(order, expected):
    columns = torch.tensor([[4, 3, 2, 1], [4, 3.95, 2, 1], [4, 3, 2.95, 1], [4, 3, 2, 2]])
    assert ties.untied(columns, 2, 1, order, margin=0.1).flatten().tolist() == expected


def test_a_check_with_no_column_left_fails():
    trial = Trial("kmax_pool", TINY)
    checker = Checker(trial, torch.zeros_like(trial.new_input()))
    with pytest.raises(AssertionError, match="nothing to check"), checker.conditions():
        pass
