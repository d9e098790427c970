"""Every kernel compiles for real GPUs, as its launcher specialises it. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.cases import CASES, WORKLOADS

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
WIDE_CONVOLUTION = (
    "conv_wide._forward",
    "conv_wide_backward._image_backward",
    "conv_wide_backward._weight_backward",
)

pytest.importorskip("triton")


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles(target):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.offline", target]
    done = subprocess.run(command, cwd=ROOT, env=compiling, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]

    assert {each["case"] for each in built} == set(CASES)
    assert {each["kernel"] for each in built} == {
        f"{path.stem}.{name}"
        for path in (ROOT / "kernels" / "gpu").glob("*.py")
        for name in re.findall(r"@Kernel\ndef (\w+)", path.read_text())
    }
    assert [each for each in built if each["shared"] > SHARED_MEMORY[target]] == []
    if target != "gfx942":  # torch's matmul flag is off, and its cuDNN flag is on in one case
        with_tf32 = {(each["case"], each["kernel"]) for each in built if each["tf32"]}
        assert with_tf32 == {("ccpm-wide-tf32", kernel) for kernel in WIDE_CONVOLUTION}
    if target == "sm_90":
        assert [each for each in built if each["case"] in WORKLOADS and each["stack"]] == []
        assert_moves_rows_as_vectors(built)


def assert_moves_rows_as_vectors(built):
    for each in built:
        memory, kernel = each["memory"], each["kernel"]
        # Atomics are relaxed. Hopper's warp-group products need a fence after writes to shared memory.
        assert "MEMBAR" not in memory or kernel in (
            "cin._contract",
            "cin._weight_backward",
            *WIDE_CONVOLUTION,
        ), each
        if each["case"] in ("fm-criteo", "dense-criteo", "dot-criteo", "ffm-criteo", "hofm-criteo"):
            assert memory.get("LDG.E.128") or kernel == "hot_rows._find", each  # which reads only ids
            if kernel.endswith(("_backward", "_scatter")):
                assert memory.get("REDG.E.ADD.F32x4"), each
