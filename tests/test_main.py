"""`python -m fastfm`, and the generated data behind it."""

import subprocess
import sys

import pytest
import torch
from sklearn.metrics import roc_auc_score

import fastfm
from fastfm.__main__ import main
from fastfm.selfcheck.learning import auc, held_out_auc, small_models
from fastfm.selfcheck.planted import planted_clicks
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.trial import Trial
from fastfm.selfcheck.workload import Workload

TINY = Workload("tiny", (5, 40, 7, 3, 11, 9), dim=4, batch=8, ffm_dim=2, device=torch.device("cpu"))
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys("pandas sklearn scipy pytest matplotlib safetensors benchmarks".split()))
runpy.run_module("fastfm", run_name="__main__")
"""


def test_runs_on_torch_and_numpy_alone():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, "--batch", "16"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert torch.__version__ in done.stdout
    assert f'backend "{"triton" if torch.cuda.is_available() else "torch"}"' in done.stdout
    assert done.stdout.count("ok, relative error") == len(TASKS)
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
    trial = Trial(op, TINY)
    ids = trial.new_input()
    torch.testing.assert_close(
        trial.peer(index_select=index_select)(ids), trial.through(fastfm.reference)(ids), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_room_for_near_ties_lets_no_real_fault_through(position, factor):
    trial = Trial("ccpm_narrow", TINY)
    right = trial.peer()(trial.new_input())
    wrong = [each * factor if i == position else each for i, each in enumerate(right)]
    with pytest.raises(AssertionError):
        trial.check(wrong, right)
