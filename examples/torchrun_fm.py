"""A factorization machine trained by several processes.

torchrun --standalone --nproc-per-node 2 examples/torchrun_fm.py [ddp | ddp-sparse | fsdp]
"""

import argparse
import os

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import fastfm
from fastfm.optim import Adam
from fastfm.selfcheck.planted import planted_clicks

BATCH, STEPS = 256, 60  # for each process


def train(engine, device):
    """This process's share of the last step's loss."""
    rank, processes = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    clicks = planted_clicks(BATCH * STEPS * processes)
    ids, labels = (each[rank::processes].to(device) for each in (clicks.ids, clicks.labels))
    sparse = engine == "ddp-sparse"
    model = fastfm.nn.FactorizationMachine(clicks.field_sizes, 16, sparse=sparse, device=device)
    if engine == "fsdp":  # the whole model, as the op reads the table after the embedding's forward returns
        fully_shard(model, mesh=distributed.init_device_mesh(device.type, (processes,)))
    else:
        model = DistributedDataParallel(model)
    optimizer = Adam(model.parameters(), lr=0.02)

    for batch, targets in zip(ids.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(model(batch), targets)
        loss.backward()
        optimizer.step()
    return loss.detach() / processes


def main(engine):
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    loss = train(engine, device)  # the model ends there: over gloo, one that outlives the group can deadlock
    distributed.all_reduce(loss)
    if distributed.get_rank() == 0:
        print(f"final loss {loss:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", nargs="?", default="ddp-sparse", choices=["ddp", "ddp-sparse", "fsdp"])
    main(parser.parse_args().engine)
