"""A pytest plugin for a run on a GPU that nobody watches, and that may be killed at its time limit."""

import gc
import os
from pathlib import Path

import pytest
import torch

KEPT_BYTES = 2**30  # of the GPU's memory, by a worker between tests


def pytest_addoption(parser):
    parser.addoption("--failures", type=Path, help="file to which each failure is added as it happens")


def pytest_configure(config):
    if path := config.getoption("failures"):
        path.touch()
        config.pluginmanager.register((Worker if hasattr(config, "workerinput") else FailureLog)(path))


def _add(path, text):
    with path.open("a") as file:
        print(text, file=file)


class FailureLog:
    """pytest itself prints failures only at the end."""

    def __init__(self, path):
        self.path, self.running = path, set()

    def pytest_runtest_logstart(self, nodeid):
        self.running.add(nodeid)

    def pytest_runtest_logreport(self, report):
        if report.when not in ("setup", "call"):  # its teardown, or the crash of its worker
            self.running.discard(report.nodeid)
        if report.failed:
            _add(self.path, f"FAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")

    def pytest_collectreport(self, report):
        if report.failed:
            _add(self.path, f"ERROR {report.nodeid}\n{report.longreprtext}\n")

    def pytest_keyboard_interrupt(self):
        for name in sorted(self.running):
            _add(self.path, f"UNFINISHED {name}")


class Worker:
    """Leaves the GPU fit for the next test, in one of xdist's processes."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_setup(self, item):
        # `--dist loadgroup` gives the test that ended a worker to the next one.
        if f"LOST THE GPU {item.nodeid}\n" in self.path.read_text():
            pytest.skip("lost the GPU before")

    @pytest.hookimpl(trylast=True)  # once the report has been sent
    def pytest_runtest_logreport(self, report):
        if report.when != "teardown" or not torch.cuda.is_initialized():
            return
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            # After an illegal address every call fails. xdist blames this test, and starts a new worker.
            _add(self.path, f"LOST THE GPU {report.nodeid}\n{error}\n")
            os._exit(1)
        if torch.cuda.memory_reserved() > KEPT_BYTES:
            gc.collect()
            torch.cuda.empty_cache()
