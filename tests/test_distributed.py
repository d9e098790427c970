"""Two processes over gloo on loopback, each with half of a batch, against one process with all of it.

Run as a script, this file is one of the two.
"""

import copy
import gc
import importlib.util
import os
import runpy
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fastfm
from fastfm import optim
from fastfm.common import ddp
from fastfm.distributed import sparse_allreduce_hook

EXAMPLE = Path(__file__).parents[1] / "examples" / "torchrun_fm.py"
SIZES = (7, 3, 21, 6)  # an odd number of rows, so that shards differ
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# Engine, sparse gradients, optimizer.
DDP_CASES = [("ddp", False, "Adam"), ("ddp", True, "Adam"), ("ddp", True, "Adagrad")]
FSDP_CASES = [("fsdp", False, "SGD"), ("fsdp", False, "Adagrad"), ("fsdp", False, "Adam")]


def batches(device="cpu", padded=True):
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        ids = torch.stack([torch.randint(-padded, rows, (16,), generator=generator) for rows in SIZES], 1)
        ids = ids.chunk(2)[distributed.get_rank()] if distributed.is_initialized() else ids
        yield ids.to(device)


def train(engine, sparse, rule, device="cpu", dtype=None):
    """The parameters after some steps, and each step's gradient norm."""
    torch.manual_seed(0)
    model = fastfm.nn.FactorizationMachine(SIZES, 8, sparse=sparse, padding_idx=-1, std=0.3, dtype=dtype)
    model.to(device)
    if engine == "ddp":
        model = replicated(model)
    elif engine == "fsdp":
        shard(model)
    optimizer, norms = getattr(optim, rule)(model.parameters(), lr=0.05), []
    for ids in batches(device):
        optimizer.zero_grad()
        (model(ids) - 1).square().mean().backward()
        norms.append(optim.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    tensors = [*model.parameters(), *norms]
    return [(each.full_tensor() if engine == "fsdp" else each).detach().cpu() for each in tensors]


def replicated(model):
    """With no hook: the first sparse lookup must supply it."""
    return DistributedDataParallel(model)


def which_hooks_run():
    """Sparse buckets through fastfm's hook: by default, in a copy, and through a hook of the user's."""
    model, ids = fastfm.nn.FactorizationMachine(SIZES, 8, sparse=True, padding_idx=-1), next(batches())
    counts = []
    with mock.patch.object(ddp, "_joined", wraps=ddp._joined) as joined:
        wrapped = replicated(model)
        own, hook = replicated(copy.deepcopy(model)), mock.Mock(wraps=sparse_allreduce_hook)
        own.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
        for make in (lambda: wrapped, lambda: copy.deepcopy(wrapped), lambda: own):
            joined.reset_mock()
            running = make()
            running(ids).sum().backward()
            counts.append(joined.call_count // 3)
    return counts, hook.call_count


def gradients_with_padding():
    """Of a large batch whose first half, and then all of which, is padding. Two passes accumulate."""
    torch.manual_seed(0)
    model = fastfm.nn.FactorizationMachine(SIZES, 8, sparse=True, padding_idx=-1, std=0.3)
    ids, found = torch.randint(3, (8192, len(SIZES))), []
    wrapped = replicated(model) if distributed.is_initialized() else model
    for padded in (len(ids) // 2, len(ids)):
        ids[:padded] = -1
        model.zero_grad()
        for _ in range(2):
            wrapped(ids.chunk(2)[distributed.get_rank()] if wrapped is not model else ids).mean().backward()
        assert model.embedding.weight.grad.is_sparse
        found.append([parameter.grad.to_dense() for parameter in model.parameters()])
    return found


def shard(module):
    from torch.distributed.fsdp import fully_shard

    fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)))


def error_from_sharding_the_embedding_alone():
    model = fastfm.nn.FactorizationMachine(SIZES, 8, padding_idx=-1)
    shard(model.embedding)
    shard(model)
    with pytest.raises(ValueError) as caught:
        model(next(batches()))
    return str(caught.value)


class OverTorchRec(nn.Module):
    def __init__(self):
        import torchrec

        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(rows, 8, name=f"table{f}", feature_names=[f"field{f}"])
            for f, rows in enumerate(SIZES)
        ]
        self.tables = torchrec.EmbeddingBagCollection(tables)
        self.pair_weight = nn.Parameter(torch.randn(6))

    def forward(self, ids):
        import torchrec

        names = [f"field{f}" for f in range(len(SIZES))]
        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        pooled = self.tables(torchrec.KeyedJaggedTensor(names, ids.t().flatten(), lengths=lengths))
        x = torch.stack([pooled[name] for name in names], 1)
        return fastfm.fm(x) + fastfm.fwfm(x, self.pair_weight)


def train_over_torchrec():
    """Logits for every sample of one batch after training, and the rows that this process holds."""
    torch.manual_seed(0)
    model = OverTorchRec()
    held, dense = sum(SIZES), list(model.parameters())
    if distributed.is_initialized():
        from torch.distributed.optim import _apply_optimizer_in_backward
        from torchrec.distributed import DistributedModelParallel
        from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
        from torchrec.distributed.types import ShardingPlan

        start = {name: value.clone() for name, value in model.state_dict().items()}
        _apply_optimizer_in_backward(torch.optim.SGD, model.tables.parameters(), {"lr": 0.05})
        places = {f"table{f}": table_wise(rank=f % 2) for f in range(len(SIZES))}
        plan = construct_module_sharding_plan(
            model.tables, places, local_size=2, world_size=2, device_type="cpu"
        )
        dense, held = [model.pair_weight], 0
        model = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}))
        for name, value in model.state_dict().items():
            for part in value.local_shards() if name.startswith("tables") else []:
                part.tensor.copy_(start[name])
                held += len(part.tensor)
    optimizer = optim.SGD(dense, lr=0.05)
    for ids in batches(padded=False):
        optimizer.zero_grad()
        (model(ids) - 1).square().mean().backward()
        optimizer.step()
    return model(next(batches(padded=False))).detach(), held


def work(job):
    if job == "torchrec":
        return train_over_torchrec()
    if job == "cuda":
        return {case: train(*case, device="cuda") for case in DDP_CASES}
    results = {case: train(*case) for case in DDP_CASES + FSDP_CASES}
    results["bfloat16"] = [train("ddp", sparse, "Adam", dtype=torch.bfloat16) for sparse in (False, True)]
    results["hooks"] = which_hooks_run()
    results["padding"] = gradients_with_padding()
    return results | {"error": error_from_sharding_the_embedding_alone()}


def in_two_processes(job, folder):
    environment = os.environ | ENVIRONMENT | ({} if job == "cuda" else NO_GPU)
    commands = [[sys.executable, __file__, job, str(rank), str(folder)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_match_one_process(ranks, cases):
    for case in cases:
        expected = train(None, *case[1:])
        assert_close(ranks[0][case], expected, msg=lambda text, case=case: f"{case}: {text}")
        assert_close(ranks[1][case], ranks[0][case], rtol=0, atol=0)


def test_ddp_and_fsdp(tmp_path):
    ranks = in_two_processes("cpu", tmp_path)
    assert_match_one_process(ranks, DDP_CASES + FSDP_CASES)
    assert_close(ranks[0]["bfloat16"], ranks[1]["bfloat16"], rtol=0, atol=0)  # replicas round alike
    assert_close([rank["padding"] for rank in ranks], [gradients_with_padding()] * 2)
    assert ranks[0]["hooks"] == ([2, 2, 2], 3)  # two tables, and the bias
    assert "shard the module that holds both the lookup and the op" in ranks[0]["error"]


def test_ddp_on_a_gpu(gpu, tmp_path):
    ranks = in_two_processes("cuda", tmp_path)
    for case in DDP_CASES:
        assert_close(ranks[0][case], train(None, *case[1:]))
        assert_close(ranks[1][case][:3], ranks[0][case][:3], rtol=0, atol=0)


@pytest.mark.skipif(importlib.util.find_spec("torchrec") is None, reason="needs TorchRec")
def test_torchrec_shards_feed_the_dense_ops(tmp_path):
    logits, held = zip(*in_two_processes("torchrec", tmp_path), strict=True)
    assert held == (SIZES[0] + SIZES[2], SIZES[1] + SIZES[3])
    assert_close(torch.cat(logits), train_over_torchrec()[0])


def test_the_torchrun_example_learns():
    options = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--rdzv-conf=is_host=1", EXAMPLE]
    printed = subprocess.check_output(command, env=os.environ | ENVIRONMENT | NO_GPU, text=True, timeout=300)
    assert float(printed.split()[-1]) < 0.5  # guessing gives 0.69


@pytest.mark.parametrize("engine", ["ddp", "ddp-sparse"])
def test_the_example_frees_its_model_before_the_group(engine, tmp_path, monkeypatch):
    """Or else it deadlocks at exit, but only in some runs."""
    start, destroy, alive = distributed.init_process_group, distributed.destroy_process_group, []

    def count_and_destroy():
        alive.append(sum(type(each) is DistributedDataParallel for each in gc.get_objects()))
        destroy()

    store = (tmp_path / "store").as_uri()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        distributed, "init_process_group", partial(start, init_method=store, world_size=1, rank=0)
    )
    monkeypatch.setattr(distributed, "destroy_process_group", count_and_destroy)
    runpy.run_path(str(EXAMPLE))["main"](engine)
    assert alive == [0]


if __name__ == "__main__":
    job, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(rank)
    torch.save(work(job), folder / f"{rank}.pt")
    gc.collect()  # no DDP model may outlive the group
    distributed.barrier()
    distributed.destroy_process_group()
