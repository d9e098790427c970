"""Compile what the launchers ask for, with no GPU: `python -m tests.kernels.offline TARGET [CASE ...]`.

Ops run on meta tensors, and each launch becomes a compilation. Prints one line of JSON per kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastfm
from fastfm.dispatch import definition, guards
from fastfm.kernels.gpu import launch
from tests.kernels.cases import CASES

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

# Global loads, stores and atomics with their widths, shared stores, shuffles and barriers.
MEMORY_INSTRUCTION = re.compile(r" ((?:LDG|STG)\.E(?:\.\d+)?|REDG?\.E\.ADD\.F\w+|STS|SHFL|BAR|MEMBAR)\b")


class StandInDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def cuobjdump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def compile_case(name):
    """The (compiled kernel, seconds) of each launch in a case."""
    built = {}

    def compile_instead(kernel, programs, arguments, budget, device, signature):
        started = time.process_time()
        compiled = kernel.through_triton(programs, arguments, budget, warmup=True)
        built.setdefault(compiled.hash, (compiled, time.process_time() - started))

    launch.Kernel._launch_through_triton = compile_instead
    guards.needs_dispatcher = lambda *_: False
    definition.check_ids = lambda *_: None
    with fastfm.backend("triton"), torch.device("meta"):
        result = CASES[name]()
        if result is not None and result.requires_grad:
            result.backward(torch.empty_like(result))
    return list(built.values())


def main(target, *names):
    triton.runtime.driver.set_active(StandInDriver(TARGETS[target]))
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None  # with a hook, constants must pass as JSON
    for name in names or CASES:
        for compiled, seconds in compile_case(name):
            facts = {
                "case": name,
                "kernel": f"{compiled.src.fn.__module__.split('.')[-1]}.{compiled.name}",
                "seconds": round(seconds, 1),
                "shared": compiled.metadata.shared,
                "tf32": "tf32" in compiled.asm.get("ptx", ""),
            }
            if target == "sm_90":
                usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(compiled, "-res-usage"))
                facts |= {
                    "registers": int(usage[1]),
                    "stack": int(usage[2]),
                    "memory": Counter(MEMORY_INSTRUCTION.findall(cuobjdump(compiled, "-sass"))),
                }
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
