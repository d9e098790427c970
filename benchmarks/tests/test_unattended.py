"""What is left of a run that loses its GPU, or is interrupted."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import unattended

# The plugin needs these three functions of torch, which is slow to import into three processes.
TORCH = """
class cuda:
    lost = False
    is_initialized, memory_reserved = lambda: True, lambda: 0

    def synchronize():
        if cuda.lost:
            raise RuntimeError("an illegal memory access")
"""
TESTS = """
import os, signal, time, torch

def test_that_loses_the_gpu():
    torch.cuda.lost = True
    raise ValueError("the first symptom")

def test_after_it():
    torch.cuda.synchronize()

def test_that_is_stuck():
    time.sleep(0.5)
    for process in (os.getppid(), os.getpid()):
        os.kill(process, signal.SIGINT)
    time.sleep(60)
"""


def run(tmp_path, *selection):
    """What pytest prints, and the file of failures."""
    pytest.importorskip("xdist")
    (tmp_path / "torch.py").write_text(TORCH)
    (tmp_path / "test_it.py").write_text(TESTS)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    options = ["-p", "xdist.plugin", "-p", "benchmarks.unattended", "-n1", "--failures=failures.txt"]
    command = [sys.executable, "-m", "pytest", *options, *selection]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    return done.stdout, (tmp_path / "failures.txt").read_text()


@pytest.mark.parametrize("scheduler", ["load", "loadgroup"])
def test_a_lost_gpu_fails_no_other_test(tmp_path, scheduler):
    printed, written = run(tmp_path, "--dist", scheduler, "-k", "not stuck")
    assert "1 passed" in printed and "test_after_it" not in written and "the first symptom" in written
    assert written.count("LOST THE GPU test_it.py::test_that_loses_the_gpu\nan illegal memory access") == 1


def test_a_stuck_test_is_named(tmp_path):
    assert run(tmp_path, "-k", "stuck")[1] == "UNFINISHED test_it.py::test_that_is_stuck\n"


@pytest.mark.parametrize(("reserved", "releases"), [(2**20, 0), (15 * 2**30, 1)])
def test_a_worker_gives_back_a_large_cache(monkeypatch, reserved, releases):
    released = []
    monkeypatch.setattr(
        unattended,
        "torch",
        SimpleNamespace(
            cuda=SimpleNamespace(
                is_initialized=lambda: True,
                synchronize=lambda: None,
                memory_reserved=lambda: reserved,
                empty_cache=lambda: released.append(True),
            )
        ),
    )
    unattended.Worker(None).pytest_runtest_logreport(SimpleNamespace(when="teardown"))
    assert len(released) == releases
