"""Averaging sparse gradients under `DistributedDataParallel`, with dense collectives alone.

torch's own sparse all-reduce exists for gloo only, and there it corrupts the heap when two finish together.
"""

import contextlib
import weakref

import torch
from torch import Tensor, distributed

from fastfm.common.torch_internals import register_on_reducer, running_ddp_model

_protected: weakref.WeakSet = weakref.WeakSet()


def protect_running_model() -> None:
    """Give the hook to the `DistributedDataParallel` that is running a sparse lookup, if it has none."""
    model = running_ddp_model()
    if model is not None and model not in _protected:
        _protected.add(model)
        with contextlib.suppress(RuntimeError):  # a model takes one hook, and the user's stands
            register_on_reducer(model, sparse_allreduce_hook)


def sparse_allreduce_hook(
    group: distributed.ProcessGroup | None, bucket: distributed.GradBucket
) -> torch.futures.Future[Tensor]:
    """A `DistributedDataParallel` communication hook that averages sparse gradients as well as dense ones.

    A model's first sparse `fastfm.lookup` registers it, unless the model has a hook already. Register it
    yourself, before the first forward pass, for sparse tables that no lookup reads.

    Args:
        group: the processes to average over, or None for the default group.
        bucket: from DDP: one table's sparse `[V, D]` gradient, or several dense gradients laid flat.

    Returns:
        A future of the mean over the processes, in the bucket's shape. A sparse mean is coalesced.

    Example:
        >>> from fastfm.distributed import sparse_allreduce_hook
        >>> store = torch.distributed.HashStore()  # for one process; torchrun needs only the backend's name
        >>> torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(3, 1, sparse=True))
        >>> model.register_comm_hook(None, sparse_allreduce_hook)
        >>> model(torch.tensor([0, 0, 2])).sum().backward()
        >>> model.module.weight.grad.to_dense().flatten()
        tensor([2., 0., 1.])
        >>> del model
        >>> torch.distributed.destroy_process_group()
    """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook  # a slow import

    grad = bucket.buffer()
    if not grad.is_sparse:
        return allreduce_hook(group, bucket)  # type: ignore[arg-type]
    grad = grad.coalesce()
    processes = distributed.get_world_size(group)
    counts = _joined(torch.tensor([len(grad.values())], device=grad.device), [1] * processes, group).tolist()
    rows, values = _joined(grad.indices().t(), counts, group), _joined(grad.values(), counts, group)
    mean = torch.sparse_coo_tensor(
        rows.t(), values / processes, grad.shape, device=grad.device, check_invariants=False
    )
    result: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=None if grad.is_cpu else [grad.device]
    )
    result.set_result(mean.coalesce())  # summed in a fixed order, so that the replicas stay equal
    return result


def _joined(own: Tensor, counts: list[int], group: distributed.ProcessGroup | None) -> Tensor:
    """Every process's tensor, one after another. They travel padded to one length."""
    padded = own.new_zeros(max(*counts, 1), *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in counts]
    distributed.all_gather(parts, padded, group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
