"""Faults that only a GPU shows."""

import dataclasses
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastfm
from tests.ops.cases import (
    EVERY_OP,
    OPS,
    TOLERANCE,
    Inputs,
    assert_near,
    case,
    check,
    differentiate,
    label,
)

BAD_ID = """
import sys, torch, fastfm
from cases import Inputs, case

backend, op, bad = sys.argv[1:]
call = case(op)(Inputs("cuda"))
with fastfm.backend(backend):
    call().sum().item()
    print("good ids passed", flush=True)
    call.arguments["x"].ids[3, 1] = int(bad)
    call().sum().item()
"""


def test_bad_id_trips_an_assertion_that_names_fastfm(gpu):
    """Each in its own process, since the assertion ends the CUDA context. Field 1 has two ids."""
    bad_ids = [2, 2, -1, 2**32, 2**40, -(2**32), 2]
    runs = [("torch", "fm", 2), *(("triton", op, bad) for op, bad in zip(OPS, itertools.cycle(bad_ids)))]

    def run(arguments):
        command = [sys.executable, "-c", BAD_ID, *map(str, arguments)]
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor(4) as pool:
        for arguments, done in zip(runs, pool.map(run, runs), strict=True):
            output = done.stdout + done.stderr
            assert "good ids passed" in output and done.returncode != 0, (arguments, output)
            assert "device-side assert" in output, (arguments, output)
            messages = [line.partition("Assertion")[2] for line in output.splitlines()]
            assert any("fastfm" in message for message in messages), (arguments, output)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_hot_rows_at_a_large_batch(gpu, op, dtype):
    def draw(t):
        call = case(op, shape=(2**15, 5, 8))(t)
        call.arguments["x"].ids[:30_000, ::2] = 1
        return call

    # Atomics add 30,000 float32 numbers one at a time, and each addition rounds.
    check(gpu, draw, dtype, coarse=op == "conv_topk", tolerance=max(TOLERANCE[dtype], 1e-4))


@pytest.mark.parametrize("op", OPS)
def test_more_blocks_than_a_grid_axis_holds(gpu, op):
    """Eight million samples, which are copies of five."""
    copies = 2**23 // 5 + 1
    t = Inputs(gpu)
    call = case(op, **({"first": False} if op == "pairwise_dot" else {}))(t)
    x, expected = call.arguments["x"], call()
    result = call(x=dataclasses.replace(x, ids=x.ids.repeat(copies, 1)))
    assert torch.allclose(result.unflatten(0, (copies, 5)), expected, atol=1e-4)
    actual = differentiate(result[-5:], t, torch.ones_like(expected))
    for name, wanted in differentiate(expected, t, torch.ones_like(expected)).items():
        assert_near(actual[name], wanted, 1e-5, name)


@pytest.mark.parametrize("shape", [(2**25, 5, 1), (1, 5, 2**25), (2**26 + 8, 5, 8)], ids=label)
def test_kmax_pool_on_very_many_columns(gpu, shape):
    """The last shape's input, and so its gradient, passes 2^31 elements."""
    x = torch.zeros(shape, dtype=torch.float16, device=gpu)
    x[:, 3] = 1
    result = fastfm.kmax_pool(x.requires_grad_(), 1, 1)
    assert (result == 1).all()
    assert torch.equal(torch.autograd.grad(result, x, torch.ones_like(result))[0], x)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("op", "kind", "options"),
    [
        *((op, kind, {}) for op in OPS for kind in ("per-field", "bags")),
        ("fm", "everything", {}),
        ("kmax_pool", "tensor", {}),
        ("conv_topk", "tensor", {"channels": 32, "filters": 32}),
    ],
    ids=label,
)
def test_cuda_graph_replays_on_new_data(gpu, backend, op, kind, options):
    t, other = Inputs(gpu), Inputs(gpu, seed=1)
    call, other_call = (case(op, kind, **options)(each) for each in (t, other))
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with fastfm.backend(backend):
        grad = t.normal(other_call().shape, mean=0.5)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            differentiate(call(), t, grad)
        with torch.cuda.graph(graph, stream=side):
            captured = differentiate(call(), t, grad)
        expected = differentiate(other_call(), other, grad)
    for name, leaf in t.leaves.items():
        leaf.detach().copy_(other.leaves[name].detach())
    if kind != "tensor":
        call.arguments["x"].ids.copy_(other_call.arguments["x"].ids)
    for _ in range(2):
        graph.replay()
    for name, wanted in expected.items():
        assert_near(captured[name], wanted, TOLERANCE[torch.float32], name)


def test_cuda_graph_of_tables_that_the_step_computes(gpu):
    """Their addresses are first seen during the capture."""
    weights = [torch.randn(size, 8, device=gpu, requires_grad=True) for size in (3, 5, 7)]
    ids = torch.randint(3, (16, 3), device=gpu)

    def step():
        result = fastfm.fm(fastfm.lookup(ids, [weight * 2 for weight in weights]))
        return result.detach(), *torch.autograd.grad(result.sum(), weights)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    for _ in range(2):
        ids.random_(3)
        weights[0].detach().normal_()
        graph.replay()
        for actual, expected in zip(captured, step(), strict=True):
            assert_near(actual, expected, TOLERANCE[torch.float32])


def test_a_profilers_hook_sees_every_launch(gpu, monkeypatch):
    triton, seen = pytest.importorskip("triton"), []
    x = torch.ones(2, 3, 4, device=gpu)
    fastfm.fm(x)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [seen.append])
    assert [fastfm.fm(x).tolist() for _ in range(2)] == [[12, 12]] * 2
    assert len(seen) == 2


def test_cuda_graph_outlives_the_caches(gpu):
    t = Inputs(gpu)
    x = case("fm", "per-field")(t).arguments["x"]
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = fastfm.fm(x)
        with torch.cuda.graph(graph):
            captured = fastfm.fm(x)
        memory = torch.zeros(2000, 8, device=gpu)
        for start in range(1200):  # a new layout and new addresses each time
            fastfm.fm(fastfm.lookup(x.ids, [memory[start + f : 2 * start // 3 + 800] for f in range(5)]))
    graph.replay()
    assert_near(captured, expected, 0)


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_new_batch_size_compiles_nothing(gpu, monkeypatch, op, kind):
    triton = pytest.importorskip("triton")

    def train(batch):
        t = Inputs(gpu)
        differentiate(case(op, kind, (batch, 5, 8))(t)(), t)

    train(5)
    train(1001)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"])
    )
    for batch in (1, 7, 999, 1008):
        train(batch)
    assert compiled == []


@pytest.mark.parametrize(("op", "kind"), [*EVERY_OP, ("fm", "per-field")])
def test_tensors_on_another_gpu_than_the_current_one(gpu, op, kind):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(torch.device("cuda", 1), case(op, kind))


@pytest.mark.parametrize(
    ("op", "options"),
    [("pairwise_dot", {}), ("fwfm", {}), ("conv_topk", {"channels": 32, "filters": 32})],
    ids=label,
)
def test_with_tf32_allowed(gpu, monkeypatch, op, options):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "ieee" if op == "conv_topk" else "tf32")
    check(gpu, case(op, "tensor", (2, 39, 16), **options), coarse=op == "conv_topk", tolerance=3e-3)
