"""The hook that averages sparse gradients under `DistributedDataParallel`."""

from fastfm.common.ddp import sparse_allreduce_hook

__all__ = ["sparse_allreduce_hook"]
