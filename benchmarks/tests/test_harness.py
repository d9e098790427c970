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

from benchmarks import report, tables
from benchmarks.contenders import rotating
from benchmarks.floor import bytes_moved, flops_per_sample
from benchmarks.harness import ROUNDS, Contest, Series
from benchmarks.memory import measure_memory
from benchmarks.verdict import QUARTER, judge
from benchmarks.workloads import DEVICE, ON_GPU, TARGET, WORKLOADS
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


def test_the_target_table_has_100000_rows_and_criteos_small_fields():
    assert TARGET.rows == 100_000
    for cut, whole in zip(TARGET.vocabulary, WORKLOADS["criteo4k"].vocabulary, strict=True):
        assert cut == whole or whole > cut >= max(TARGET.vocabulary) - 1


@pytest.mark.parametrize(("sparse", "written"), [(True, 3), (False, 27)])
def test_floor_reads_distinct_rows_and_writes_the_gradient(sparse, written):
    trial = Trial("fm", replace(WORKLOADS["equal"], vocabulary=(9, 9, 9), batch=100, sparse=sparse))
    ids, rows, result = 100 * 3 * 8, 3 * 16 * 4, 100 * 4
    once = ids + rows + 2 * result + written * 16 * 4
    assert bytes_moved(trial, trial.new_input(), result, cache_bytes=10**6) == once
    assert bytes_moved(trial, trial.new_input(), result, cache_bytes=0) == once + ids + rows


def test_floor_counts_only_selected_positions_going_back():
    first, second = 2 * 4 * 6 * 16, 2 * 4 * 4 * 5 * 16
    assert flops_per_sample(Trial("ccpm_narrow", TARGET, "dense")) == (
        39 * first + 19 * second,
        2 * (19 * first + 3 * second),
    )


def test_noise_is_the_spread_between_rounds():
    def noise(samples):
        series = Series(itertools.cycle(samples).__next__, seconds=0)
        series.count = ROUNDS
        for round_number in range(ROUNDS):
            series.play(round_number)
        return series.noise()

    assert noise([1, 1, 1, 1, 50, 1, 1, 1, 1]) == 0
    assert noise([0.7, 1, 1.3]) == pytest.approx(1.58 * 0.6 / 3)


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


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_contender_that_cannot_be_captured_spoils_nothing():
    x = torch.randn(1000, device=DEVICE, requires_grad=True)
    contest = Contest(
        {"waits": lambda: x.sum().item(), "fastfm": lambda: torch.autograd.grad(x.square().sum(), x)}
    )
    contest.first_calls()
    contest.measure(Mock(), seconds=0)
    assert "no_graph" in contest.results["waits"]
    assert "graph" in contest.results["fastfm"], contest.results
    assert torch.randn(4, device=DEVICE).isfinite().all()


def row(ours=15e-6, **changes):
    contenders = {
        "fastfm": {"call": 100e-6, "graph": ours, "activation": 10, "peak": 50},
        "eager": {"call": 200e-6, "no_graph": "RuntimeError: it waits", "activation": 400, "peak": 440},
        "compiled": {"call": 290e-6, "graph": 60e-6, "activation": 100, "peak": 140},
        "naive": {"call": 920e-6},
    }
    labels = dict(section=tables.TARGETS, work="fm", workload="criteo4k", mode="forward + backward")
    return labels | dict(device="Some GPU", versions="torch 2", target=3, contenders=contenders) | changes


def test_verdict_compares_whole_times_and_memory_with_the_best_peer():
    verdict = judge(row(activation_target=0.1, peak_target=0.3, lag_limit=50e-6, time_limit=90e-6))
    assert verdict.best == {"call": "eager", "graph": "compiled"}
    assert verdict.speedup == pytest.approx({"call": 2, "graph": 4})
    assert verdict.over_naive == pytest.approx(9.2)
    assert verdict.memory == {"peak": (50, 140), "activation": (10, 100)}
    assert verdict.met == dict(call=False, graph=True, peak=False, activation=True, lag=True, time=False)


@pytest.mark.parametrize(
    ("ours", "noise", "shown"),
    [(58e-6, 0, "tie"), (62e-6, 0, "tie"), (50e-6, 0.1, "1.20"), (50e-6, 0.3, "tie")],
)
def test_a_ratio_within_the_noise_of_1_is_a_tie(ours, noise, shown):
    measured = row(ours)
    measured["contenders"]["fastfm"]["graph_noise"] = noise
    assert tables.summary(measured)["speed-up"] == f"2.00 / {shown}"


@pytest.mark.parametrize(("call", "peak", "linear"), [(4.2, 400, True), (16, 400, False), (4.2, 1600, False)])
def test_growth_is_judged_in_time_and_in_memory(call, peak, linear):
    contenders = {"fastfm": {"call": call, "peak": peak}, QUARTER: {"call": 1, "peak": 100}}
    assert judge(row(contenders=contenders, target=None, growth_limit=6)).met == {"growth": linear}


def test_failing_to_be_captured_misses_the_target():
    measured = row(target=1)
    del measured["contenders"]["fastfm"]["graph"]
    assert judge(measured).met == {"call": True, "graph": False}


def test_nearing_the_floor_meets_a_target():
    assert judge(row(target=50, floor=11e-6)).met["graph"]
    assert not judge(row(target=50, floor=10e-6)).met["graph"]


def test_each_section_has_its_table():
    def case(work, section, **facts):
        return row(work=work, section=section, **{"target": None} | facts)

    rows = [
        case("fm", tables.LIMITS, mode="lag", lag_limit=10e-6),
        case("fm", tables.LIMITS, mode="plain", target=0.7, peak_target=0.3),
        case("ffm", tables.LIMITS, mode="lag", lag_limit=10e-6),
        case("fm", tables.SHAPES),
        case("fit", tables.WHOLE),
    ]
    page = tables.as_markdown(rows, tables.SECTIONS)
    assert "| criteo4k, lag | -100 | -100 |\n| criteo4k, plain | **2.00 / 4.00, 36%** |  |" in page
    assert "| criteo4k, forward + backward | 2.00 / 4.00 |" in page
    assert (
        "| fit | criteo4k | forward + backward | 0.100 / 0.015 | eager / compiled | 0.200 / 0.060 |" in page
    )


def test_a_partial_run_updates_its_own_rows(tmp_path, capsys):
    def report_on(*rows):
        (tmp_path / "run.json").write_text(
            json.dumps({"benchmarks": [{"extra_info": each} for each in rows]})
        )
        report.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])

    report_on(row(), row(work="ffm"), row(work="hofm", target=None))
    report_on(row(ours=120e-6), row(work="ffm", ours=1, partial=True), {})
    lines = (tmp_path / "benchmarks/results/some-gpu.jsonl").read_text().splitlines()
    assert [json.loads(line)["contenders"]["fastfm"]["graph"] for line in lines] == [120e-6, 15e-6, 15e-6]
    page = (tmp_path / "docs/results.md").read_text(encoding="utf-8")
    for expected in ("Some GPU", "torch 2", "| 2.00 / 0.50 |", "| no |", "| not speed |"):
        assert expected in page
    assert ">ffm<" in (tmp_path / "docs/results-some-gpu.svg").read_text(encoding="utf-8")
    printed = capsys.readouterr().out
    assert "2.00 / 0.50" in printed and "eager cannot be captured" in printed


def test_report_names_a_file_that_is_no_run(tmp_path, capsys):
    (tmp_path / "cut.json").write_text('{"benchmarks": [')
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "cut.json"), "--root", str(tmp_path)])
    assert "cut.json is not the JSON of a benchmark run" in capsys.readouterr().err


def test_a_run_from_pytest_to_its_rows(tmp_path):
    ours, theirs = tmp_path / "results.json", tmp_path / "plugin.json"
    case = "benchmarks/test_ops.py::test_op[fm-small-both]"
    options = ("--seconds=0", "--contenders=fastfm,eager", f"--results={ours}", f"--benchmark-json={theirs}")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", case, "-p", "no:cacheprovider", *options],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    (measured,) = report.read_run(ours)
    assert report.read_run(theirs) == [measured]
    assert measured["partial"] and measured["contenders"].keys() == {"fastfm", "eager"}
    assert judge(measured).speedup.keys() == ({"call", "graph"} if DEVICE.type == "cuda" else {"call"})
