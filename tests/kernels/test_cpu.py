"""What only the Numba kernels can get wrong: memory that is not theirs, threads, forks and the disk cache."""

import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastfm
from fastfm.kernels.cpu import launch, threads
from fastfm.kernels.cpu.numbering import number_rows_
from tests.ops.cases import EVERY_OP, OPS, Inputs, Kind, assert_same, case, check, differentiate, label
from tests.optim.tables import OURS, new_table, random_gradient, run, twin

CPU, ROOT = torch.device("cpu"), Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def numba_backend():
    with fastfm.backend("numba"):
        yield


@pytest.fixture
def set_threads(monkeypatch, request):
    """Makes even the smallest call worth every thread."""
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    return torch.set_num_threads


def before_a_guard_page(tensor):
    """A copy whose last byte is the last that may be read."""
    if not tensor.numel():
        return tensor
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0)
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dim", [1, 3, 13, 21])
@pytest.mark.parametrize(
    ("op", "kind"),
    [
        *((op, kind) for op in OPS[1:] for kind in ("tensor", "stacked")),
        ("kmax_pool", "tensor"),
        ("dense", "jagged"),
    ],
)
def test_no_vector_reads_past_the_last_row(op, kind, dim):
    check(CPU, case(op, kind, (7, 5, dim)), view=before_a_guard_page, tolerance=2e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=label)
def test_every_half_precision_number_is_read_exactly(dtype):
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32)
    assert_same(fastfm.lookup(torch.arange(len(table))[:, None], table).dense()[:, 0], table)


@pytest.mark.parametrize("kind", ["stacked", "shared-padding", "everything", "jagged"])
@pytest.mark.parametrize("op", OPS)
def test_any_number_of_threads_gives_the_same_table_gradients(set_threads, op, kind):
    draw, found = case(op, kind, (700, 5, 8)), []
    for count in (1, 3, 3):
        set_threads(count)
        t = Inputs(CPU)
        found.append(differentiate(draw(t)(), t))
    for name, expected in found[0].items():
        assert_same(found[2][name], found[1][name])
        if name == "result" or name.startswith(("table", "linear")):
            assert_same(found[1][name], expected)
        else:  # each thread sums a weight's gradient over its own samples
            torch.testing.assert_close(found[1][name], expected, rtol=0, atol=1e-4 * expected.norm().item())


@pytest.mark.parametrize(("op", "kind"), [*((op, "tensor") for op in (*OPS[1:], "kmax_pool")), *EVERY_OP])
@pytest.mark.parametrize("batch", [2, 37])
def test_more_threads_than_samples_or_fields(set_threads, op, kind, batch):
    set_threads(7)
    check(CPU, case(op, kind, (batch, 5, 8)), coarse=op == "conv_topk")


@pytest.mark.parametrize("rule", OURS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_threads_step_as_plain_pytorch_does(set_threads, rule, dtype):
    set_threads(3)
    table = new_table(CPU, (5000, 19), dtype)
    other, gradients = twin(table), [random_gradient(table, 3000) for _ in range(2)]
    run(OURS[rule]([table], lr=0.1), table, gradients)
    with fastfm.backend("torch"):
        run(OURS[rule]([other], lr=0.1), other, gradients)
    # The same noise rounds bfloat16 alike, but for the few sums that differ across a boundary.
    assert (~torch.isclose(table, other, rtol=1e-4, atol=1e-4)).float().mean() < 1e-3 * (
        dtype.itemsize == 2
    ) + 1e-9


def test_torchs_thread_count_rules_and_small_calls_stay_on_one_thread(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    used, run_phases = [], launch.run_phases
    monkeypatch.setattr(launch, "run_phases", lambda *given: used.append(given[-1]) or run_phases(*given))
    for count, batch in ((1, 4096), (3, 4096), (3, 2)):
        torch.set_num_threads(count)
        fastfm.fm(torch.ones(batch, 39, 16))
        assert torch.get_num_threads() == count
    assert used == [3]


def test_a_bad_id_on_another_thread_is_named(set_threads):
    set_threads(3)
    call = case("fm", shape=(90, 5, 8))(Inputs(CPU))
    call.arguments["x"].ids[89, 1] = 2**40
    with pytest.raises(IndexError, match=r"at ids\[89, 1\]"):
        call()


@pytest.mark.parametrize("sparse", [False, True])
def test_an_id_changed_behind_autograds_back_is_not_written_through(sparse):
    call = case("fm", Kind(sparse=sparse))(Inputs(CPU))
    result = call().sum()
    call.arguments["x"].ids.numpy()[3, 1] = 2**40
    with pytest.raises(IndexError, match="outside field 1"):
        result.backward()


def test_calls_from_several_threads(set_threads):
    set_threads(2)

    def gradients(seed):
        t = Inputs(CPU, seed=seed % 2)
        return differentiate(case("fm", "sparse", (300, 5, 8))(t)(), t)["table0"]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradients, range(40)))
    for seed, gradient in enumerate(found):
        assert_same(gradient, found[seed % 2])


@given(
    span=st.sampled_from([1, 64, 65, 5000, 2**24, 2**45]), count=st.integers(0, 300), seed=st.integers(0, 99)
)
def test_rows_are_numbered_in_order(span, count, seed):
    rows = torch.randint(-1, span, (count,), generator=torch.Generator().manual_seed(seed)).repeat(2)
    numbers = rows.clone()
    distinct = number_rows_(numbers, span)
    assert torch.equal(distinct, rows[rows >= 0].unique())
    assert torch.equal(distinct[numbers[rows >= 0]], rows[rows >= 0]) and (numbers[rows < 0] == -1).all()


def test_a_sparse_gradient_names_each_row_once():
    model = fastfm.nn.FactorizationMachine([50, 10**6], 8, sparse=True)
    model(torch.randint(50, (200, 2))).sum().backward()
    for table in (model.embedding, model.linear):
        rows = table.weight.grad._indices()[0]
        assert torch.equal(rows, rows.unique())


IN_A_NEW_PROCESS = """
import multiprocessing, threading
import torch, fastfm

x = torch.randn(1024, 39, 13)
torch.set_num_threads(1)
expected = fastfm.reference.fm(x)

def agrees(_=None):
    torch.set_num_threads(3)
    found = fastfm.fm(x)
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)
    return torch.allclose(found, expected, atol=1e-3)

assert agrees()
assert multiprocessing.get_start_method(allow_none=True) is None
callers = [threading.Thread(target=lambda: [agrees() for _ in range(20)]) for _ in range(3)]
[caller.start() for caller in callers], [caller.join() for caller in callers]
forked = dict(num_workers=1, multiprocessing_context="fork")
loader = torch.utils.data.DataLoader(range(2), collate_fn=agrees, **forked)
assert list(loader) == [True, True]
from fastfm.kernels.cpu import fm
print(fm.forward_kernel._compiled(torch.float32, fastfm.kernels.cpu.vectors.LANES)[2].cache_hits)
"""


def in_a_new_process(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_threads_and_forked_workers_on_each_layer_from_the_disk_cache(layer):
    fastfm.fm(torch.ones(2, 3, 4))
    assert in_a_new_process(IN_A_NEW_PROCESS, NUMBA_THREADING_LAYER=layer) == "1"


def test_runs_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    nowhere = dict(
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    code = "import torch, fastfm; print(fastfm.kmax_pool(torch.arange(5.0), 2, 0).tolist())"
    assert in_a_new_process(code, FASTFM_BACKEND="numba", **nowhere) == "[4.0, 3.0]"


NARROWER = """
import torch
from fastfm.kernels.cpu.vectors import LANES
from tests.kernels.test_cpu import CPU, before_a_guard_page, case, check
for op in ("pairwise_dot", "conv_topk"):
    check(CPU, case(op, shape=(7, 19, 13)), view=before_a_guard_page)
print(LANES)
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="every test runs so here")
def test_vectors_of_eight_without_masks():
    haswell = dict(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")
    assert in_a_new_process(NARROWER, FASTFM_BACKEND="numba", **haswell) == "8"


@pytest.mark.parametrize("reduce", ["all", "pair"])
@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (35, 7, 13), (18, 3, 40), (17, 39, 16), (3, 1, 4), (3, 4, 0)], ids=label
)
def test_pair_matrices_past_one_tile(shape, reduce):
    check(CPU, case("bilinear", "tensor", shape, reduce=reduce), view=before_a_guard_page)


@pytest.mark.parametrize("shape", [(3, 2, 4), (3, 39, 4), (3, 16, 4), (3, 7, 8)], ids=label)
def test_ffm_in_whole_vectors(shape):
    check(CPU, case("ffm", "stacked", shape), view=before_a_guard_page)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
@pytest.mark.parametrize(
    "kind",
    [
        Kind("by_partner"),
        Kind("by_partner", values=True, padding=0, frozen_rows=True, sparse=True, ids=torch.int32),
        Kind("by_partner", padding="per_field", frozen_tables=True, bags=True, sparse="mixed"),
    ],
)
def test_tables_by_partner_are_copied_side_by_side_for_a_large_batch(kind, dtype):
    from fastfm.kernels.cpu.by_partner import side_by_side

    draw = case("ffm", kind, (900, 5, 4))
    assert len(side_by_side(draw(Inputs(CPU)).arguments["x"]).tables) == 1
    check(CPU, draw, dtype)
