"""Calls that launch every kernel: the benchmark workloads, then the other compile-time branches."""

from unittest import mock

import torch

import fastfm
from tests.optim.kernel_calls import launch_optimizer_kernels

BATCH = 4096


def weights(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def ids(columns, dtype=torch.int64):
    return torch.empty(BATCH, columns, dtype=dtype)


def fields(count, *row, **options):
    sizes = range(1000, 1000 + count)
    return fastfm.lookup(ids(count), weights(sum(sizes), *row), field_sizes=sizes, **options)


def linear(x):
    return weights(len(x.tables[0]))


def fm(count, dim, **options):
    x = fields(count, dim, **options)
    return fastfm.fm(x, linear(x))


def ccpm(channels, heights, **options):
    return fastfm.nn.CCPMStack(39, channels, heights, **options)(fields(39, 16))


def wide(call, design="fused", tf32=False):
    """Both passes of wide convolutions, since each reads these settings."""
    with (
        mock.patch("fastfm.kernels.gpu.conv_topk.WIDE_DESIGN", design),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32),
    ):
        result = call()
        result.backward(torch.empty_like(result))


def ccpm_wide():
    return ccpm((64, 128, 256), (7, 5, 3), padding="full", order="position")


def conv(x, channels, filters, **options):
    return fastfm.conv_topk(x, weights(filters, channels, 2, 1, dtype=x.dtype), k=2, **options)


def afm(x, width, **options):
    network = (weights(*shape, dtype=x.dtype) for shape in ((width, x.shape[2]), (width,), (width,)))
    return fastfm.afm(x, *network, **options)


def cin(x, width, outputs):
    _, count, dim = x.shape
    hidden = width and weights(BATCH, width, dim, dtype=x.dtype)
    weight = weights(outputs, count, width or count, dtype=x.dtype)
    return fastfm.cin(x, hidden, weight, weights(outputs, dtype=x.dtype))


def everything(dtype):
    """A table per field with differing strides, a frozen row, bags, padding and values."""
    embedding = torch.nn.Embedding(9, 6, padding_idx=1, dtype=dtype)
    tables = [embedding, weights(6, 7, dtype=dtype).t(), weights(5, 6, dtype=dtype)]
    return fastfm.lookup(
        ids(6, torch.int16),
        tables,
        values=weights(BATCH, 6),
        padding_idx=-1,
        bag_sizes=(1, 3, 2),
        pool="mean",
    )


def jagged(**options):
    offsets = torch.empty(39 * BATCH + 1, dtype=torch.int32)
    return fastfm.lookup(
        ids(100).flatten(), weights(3900, 16), field_sizes=[100] * 39, offsets=offsets, **options
    )


def by_partner():
    return fastfm.lookup(ids(5), [weights(50, 4) for _ in range(5)], by_partner=True)


WORKLOADS = {
    "fm-criteo": lambda: fm(39, 16),
    "fm-avazu": lambda: fm(24, 40),
    "fm-frappe": lambda: fm(10, 10),
    "fm-dlrm": lambda: fm(26, 128, sparse=True),
    "bi-criteo": lambda: fastfm.bi_interaction(weights(BATCH, 39, 16)),
    "dense-criteo": lambda: fastfm.lookup(ids(39), [weights(9 + f, 16) for f in range(39)]).dense(),
    "bags-criteo": lambda: jagged(pool="mean", padding_idx=0).dense(),
    "dot-criteo": lambda: fastfm.pairwise_dot(fields(39, 16)),
    "dot-dlrm": lambda: fastfm.pairwise_dot(
        fields(26, 128, sparse=True), first=weights(BATCH, 128), order="tril"
    ),
    "fwfm-criteo": lambda: fastfm.fwfm(fields(39, 16), weights(741)),
    "ffm-criteo": lambda: fastfm.ffm(fields(39, 39 * 4)),
    "ffm-avazu": lambda: fastfm.ffm(fields(24, 24, 8)),
    "hofm-criteo": lambda: fastfm.hofm(fields(39, 16), 3),
    "afm-criteo": lambda: afm(fields(39, 16), 16, dropout=0.1),
    "cin-first": lambda: cin(fields(39, 16), None, 128),
    "cin-later": lambda: cin(fields(39, 16), 128, 128),
    "ccpm-narrow": lambda: ccpm((4, 4), (6, 5)),
    "ccpm-wide": lambda: wide(ccpm_wide),
    "ccpm-wide-tf32": lambda: wide(ccpm_wide, tf32=True),
    "ccpm-wide-cudnn": lambda: wide(ccpm_wide, "cudnn"),
    "optimizers": lambda: launch_optimizer_kernels("meta"),
    "kmax": lambda: fastfm.kmax_pool(weights(BATCH, 4, 39, 16), 19, 2),
}

BRANCHES = {
    "fm-everything": lambda: fastfm.fm(everything(torch.bfloat16)),
    "dot-float64": lambda: fastfm.pairwise_dot(everything(torch.float64), diagonal=True),
    "fwfm-float16": lambda: fastfm.fwfm(
        weights(BATCH, 5, 8, dtype=torch.float16), weights(10, dtype=torch.float16), fields(5)
    ),
    "ffm-pair": lambda: fastfm.ffm(by_partner(), reduce="pair"),
    "ffm-none": lambda: fastfm.ffm(weights(BATCH, 3, 3, 5), reduce="none"),
    "afm-wide": lambda: afm(weights(BATCH, 5, 128, dtype=torch.float16), 128),
    "cin-float64": lambda: cin(everything(torch.float64), 5, 7),
    "conv-float64": lambda: fastfm.conv_topk(
        everything(torch.float64),
        weights(2, 1, 2, 1, dtype=torch.float64),
        k=2,
        activation="relu",
        stride=2,
        order="position",
    ),
    "conv-wide-lookup": lambda: wide(lambda: conv(everything(torch.bfloat16), 1, 300, activation="relu")),
    "conv-wide-float16": lambda: wide(
        lambda: conv(weights(BATCH, 20, 7, 5, dtype=torch.float16), 20, 3, stride=2)
    ),
    "kmax-48": lambda: fastfm.kmax_pool(weights(8, 100, 4), 48, 1, order="position"),
    "kmax-tall": lambda: fastfm.kmax_pool(weights(8, 5000, dtype=torch.float16), 100, 1),
}

CASES = WORKLOADS | BRANCHES
