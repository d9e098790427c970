"""The benchmarks' harness, workloads and report. Nothing here depends on how long anything takes."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from benchmarks import report
from benchmarks.floor import bytes_moved
from benchmarks.harness import ROUNDS, Contest, rotating
from benchmarks.memory import measure_memory
from benchmarks.verdict import judge
from benchmarks.workloads import DEVICE, EXTREME_IDS, WORKLOADS
from fastfm.selfcheck.trial import Trial


@pytest.mark.parametrize(
    ("name", "distinct", "hottest", "top_100"), [("dlrm", 0.21, 3672, 0.53), ("avazu", 0.09, 3892, 0.71)]
)
def test_ids_are_as_skewed_as_4096_real_rows(name, distinct, hottest, top_100):
    workload = replace(WORKLOADS[name], batch=4096)
    ids = workload.ids(seed=5)
    assert (ids >= 0).all() and (ids < torch.tensor(workload.vocabulary, device=DEVICE)).all()
    counts = (ids + workload.offsets()).unique(return_counts=True)[1]
    assert len(counts) / ids.numel() == pytest.approx(distinct, abs=0.005)
    assert counts.max().item() == pytest.approx(hottest, rel=0.02)
    assert counts.topk(100).values.sum().item() / ids.numel() == pytest.approx(top_100, abs=0.01)


def test_floor_counts_distinct_rows():
    trial = Trial("fm", replace(EXTREME_IDS["equal"], vocabulary=(9, 9, 9), batch=100))
    ids, rows, result = 100 * 3 * 8, 3 * 16 * 4, 100 * 4
    assert bytes_moved(trial, trial.new_input(), result, cache_bytes=10**6) == ids + 2 * rows + 2 * result
    assert bytes_moved(trial, trial.new_input(), result, cache_bytes=0) == 2 * ids + 3 * rows + 2 * result


def test_activation_memory_leaves_out_what_a_call_returns():
    def call():
        scratch = torch.ones(1_000_000, device=DEVICE)
        return scratch.repeat(3)

    assert measure_memory(call, DEVICE) == pytest.approx({"peak": 16e6, "activation": 4e6}, rel=0.01)


def test_memory_counts_numpy_arrays_too():
    measured = measure_memory(lambda: np.ones(500_000).repeat(3), torch.device("cpu"))
    assert measured == pytest.approx({"peak": 16e6, "activation": 4e6}, rel=0.01)


def test_contenders_take_turns_over_rotating_inputs():
    log = []
    contest = Contest(
        {
            name: rotating(lambda given, name=name: log.append((name, given)), "abc")
            for name in ("fastfm", "eager")
        }
    )
    contest.measure(Mock(), seconds=1e3, graphs=False, memory=False)
    assert len(list(itertools.groupby(name for name, _ in log))) >= 2 * ROUNDS
    assert "".join(given for name, given in log if name == "eager").startswith("abcabc")


def test_disagreement_and_our_own_failure_fail_the_case():
    with pytest.raises(AssertionError, match="fastfm and eager disagree"):
        Contest({"eager": lambda: 2, "fastfm": lambda: 1}).first_calls(torch.testing.assert_close)
    with pytest.raises(ZeroDivisionError):
        Contest({"fastfm": lambda: 1 / 0}).first_calls()


def test_a_failing_peer_is_recorded_and_left_out():
    contest = Contest({"fastfm": lambda: 1, "broken": lambda: 1 / 0})
    contest.first_calls()
    contest.measure(Mock(), seconds=0, graphs=False, memory=False)
    assert contest.results["broken"] == {"error": "ZeroDivisionError: division by zero"}
    assert "call" in contest.results["fastfm"]


def test_a_contender_that_cannot_be_captured_spoils_nothing(gpu):
    x = torch.randn(1000, device=gpu, requires_grad=True)
    contest = Contest(
        {"waits": lambda: x.sum().item(), "fastfm": lambda: torch.autograd.grad(x.square().sum(), x)}
    )
    contest.first_calls()
    contest.measure(Mock(), seconds=0)
    assert "no_graph" in contest.results["waits"]
    assert "graph" in contest.results["fastfm"], contest.results
    assert torch.randn(4, device=gpu).isfinite().all()


def row(ours=30e-6, **changes):
    contenders = {
        "fastfm": {"call": 110e-6, "graph": ours, "activation": 10, "peak": 50},
        "eager": {"call": 200e-6, "no_graph": "RuntimeError: it waits", "activation": 400, "peak": 440},
        "compiled": {"call": 290e-6, "graph": 60e-6, "activation": 100, "peak": 140},
        "naive": {"call": 920e-6},
        "zeroing": {"call": 35e-6, "graph": 20e-6},
    }
    labels = dict(work="fm", workload="criteo4k", mode="lookup, forward + backward")
    return labels | dict(device="Some GPU", versions="torch 2", target=3, contenders=contenders) | changes


def test_verdict_takes_zeroing_off_both_sides():
    verdict = judge(row(naive_target=20, memory_target=0.25, lag_limit=50e-6))
    assert verdict.best == {"call": "eager", "graph": "compiled"}
    assert verdict.speedup == pytest.approx({"call": 2, "graph": 4})
    assert verdict.over_naive == pytest.approx(10)
    assert verdict.met == {"call": False, "graph": True, "naive": False, "memory": True, "lag": True}


def test_our_cheaper_zeroing_is_all_that_comes_off_our_time():
    measured = row()
    measured["contenders"]["our zeroing"] = {"graph": 10e-6}
    assert judge(measured).speedup["graph"] == pytest.approx(2)


def test_failing_to_be_captured_misses_the_target():
    measured = row(target=1)
    del measured["contenders"]["fastfm"]["graph"]
    assert judge(measured).met == {"call": True, "graph": False}


def test_nearing_the_floor_meets_a_target():
    assert judge(row(target=50, floor=8e-6)).met["graph"]
    assert not judge(row(target=50, floor=6e-6)).met["graph"]


def test_a_time_lost_in_the_zeroing_gives_a_bounded_ratio():
    assert 0 < judge(row(ours=19.9e-6)).speedup["graph"] < 50


def test_a_partial_run_updates_its_own_rows(tmp_path, capsys):
    def report_on(*rows):
        (tmp_path / "run.json").write_text(
            json.dumps({"benchmarks": [{"extra_info": each} for each in rows]})
        )
        report.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])

    report_on(row(), row(work="ffm"))
    report_on(row(ours=100e-6), row(work="ffm", ours=1, partial=True), {})
    lines = (tmp_path / "benchmarks/results/some-gpu.jsonl").read_text().splitlines()
    assert [json.loads(line)["contenders"]["fastfm"]["graph"] for line in lines] == [100e-6, 30e-6]
    page = (tmp_path / "docs/results.md").read_text(encoding="utf-8")
    for expected in (
        "Some GPU",
        "torch 2",
        "| 2.00 / 0.50 |",
        "| no |",
        "| not call |",
        "eager cannot be captured",
    ):
        assert expected in page
    assert "ffm, criteo4k" in (tmp_path / "docs/results-some-gpu.svg").read_text(encoding="utf-8")
    assert "2.00/0.50" in capsys.readouterr().out


def test_report_names_a_file_that_is_no_run(tmp_path, capsys):
    (tmp_path / "cut.json").write_text('{"benchmarks": [')
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "cut.json"), "--root", str(tmp_path)])
    assert "cut.json is not the JSON of a benchmark run" in capsys.readouterr().err


def test_a_run_from_pytest_to_its_rows(tmp_path):
    ours, theirs = tmp_path / "results.json", tmp_path / "plugin.json"
    case = "benchmarks/test_ops.py::test_op[fm-small-lookup-both]"
    options = ("--seconds=0", "--contenders=fastfm,eager", f"--results={ours}", f"--benchmark-json={theirs}")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", case, "-p", "no:cacheprovider", *options],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    (measured,) = report.read_run(ours)
    assert report.read_run(theirs) == [measured]
    assert measured["partial"] and measured["contenders"].keys() - {"our zeroing"} == {
        "fastfm",
        "eager",
        "zeroing",
    }
    assert judge(measured).speedup.keys() == ({"call", "graph"} if DEVICE.type == "cuda" else {"call"})
