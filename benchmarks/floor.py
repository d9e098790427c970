"""The least time an op could take: its bytes or its arithmetic, over this GPU's measured rates."""

import functools
from operator import mul

import torch
import torch.nn.functional as F

import fastfm
from benchmarks.graphs import time_on_device


@functools.cache
def _best_seconds(what, dtype):
    if what == "copy":
        source = torch.ones(2**30, dtype=dtype, device="cuda")
        work = functools.partial(torch.empty_like(source).copy_, source)
    elif what == "matmul":
        square = torch.randn(4096, 4096, dtype=dtype, device="cuda")
        work = functools.partial(torch.mm, square, square)
    else:  # in TF32, by torch's default for convolutions
        image, weight = (
            torch.randn(shape, dtype=dtype, device="cuda").contiguous(memory_format=torch.channels_last)
            for shape in ((64, 512, 32, 32), (512, 512, 3, 3))
        )
        work = functools.partial(F.conv2d, image, weight, padding=1)
    return min(time_on_device(work) for _ in range(6))


def bytes_per_second():
    return 2 * 2**30 / _best_seconds("copy", torch.uint8)


def flops_per_second(dtype, convolution):
    matmul = 2 * 4096**3 / _best_seconds("matmul", dtype)
    return max(matmul, 2 * 64 * 32**2 * 512**2 * 9 / _best_seconds("conv", dtype)) if convolution else matmul


def flops_per_sample(trial):
    """The arithmetic that an op cannot avoid, forward and backward."""
    w = trial.workload
    if trial.op in ("fm", "bi_interaction"):
        return 3 * w.fields * w.dim, 2 * w.fields * w.dim
    if trial.op in ("pairwise_dot", "fwfm"):
        fields = w.fields + w.first
        return fields * (fields - 1) * w.dim, 2 * fields * (fields - 1) * w.dim
    if trial.op == "ffm":
        return (w.fields * (w.fields - 1) * w.ffm_dim,) * 2
    if trial.op in ("afm", "cin"):
        weight = trial.task.weights[trial.op == "cin"]
        forward = weight.numel() * (2 * w.dim if trial.op == "cin" else w.fields * (w.fields - 1))
        return forward, 2 * forward
    if not trial.op.startswith("ccpm"):
        return 0, 0
    per_position = [2 * weight.numel() * w.dim for weight in trial.task.weights[::2]]
    kept = fastfm.kmax_schedule(w.fields, len(per_position))
    # Only the selected positions have a gradient.
    return sum(map(mul, per_position, (w.fields, *kept))), 2 * sum(map(mul, per_position, kept))


def bytes_moved(trial, given, result_bytes, cache_bytes):
    """What must cross the memory bus for one input. A dense table gradient is written whole.

    A table row counts once however often the batch names it, and a backward pass reads its input
    again only as far as that does not fit in the cache.
    """
    workload = trial.workload
    if trial.source == "dense":
        ids, embeddings = 0, given.nbytes
    else:
        ids, embeddings = (
            given.nbytes,
            len((given + trial.offsets).unique()) * trial.width * workload.dtype.itemsize,
        )
    weights = sum(weight.nbytes for weight in trial.task.weights)
    forward = ids + embeddings + weights + result_bytes
    if not trial.backward:
        return forward
    needed_again = ids if trial.op in ("per_field", "kmax_pool") else ids + embeddings + weights
    dense = trial.tables and not workload.sparse
    gradient = sum(table.nbytes for table in trial.tables) if dense else embeddings
    return forward + max(needed_again - cache_bytes, 0) + result_bytes + gradient + weights


def floor_seconds(trial, given, result_bytes):
    cache = torch.cuda.get_device_properties(given.device).L2_cache_size
    forward, backward = flops_per_sample(trial)
    flops = trial.workload.batch * (forward + backward * trial.backward)
    return max(
        bytes_moved(trial, given, result_bytes, cache) / bytes_per_second(),
        flops / flops_per_second(trial.workload.dtype, trial.op.startswith("ccpm")),
    )
