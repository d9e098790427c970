"""Misuse of an op or a backend: the message names the argument, what was expected and what came."""

import pytest
import torch
from torch import ones

import fastfm
from fastfm import bi_interaction, conv_topk, ffm, fm, fwfm, kmax_pool, kmax_schedule, lookup, pairwise_dot

X, IDS, WEIGHT = ones(2, 3, 4), ones(2, 3, dtype=torch.int64), ones(2, 1, 3, 1)
LOOKUP = lookup(IDS, ones(5, 4))
MISUSE = {
    TypeError: {
        "x must be a float32.*got a torch.int64": lambda: fm(X.long()),
        "x must be .* got ndarray": lambda: bi_interaction(X.numpy()),
        "x must be strided, got torch.sparse_coo": lambda: fm(X.to_sparse()),
        "linear must be a fastfm.lookup beside a dense x": lambda: fm(X, ones(5)),
        "linear must be a float32.*int64": lambda: fm(LOOKUP, ones(5).long()),
        "first must have x's dtype, torch.float32, got torch.float64": lambda: pairwise_dot(
            X, first=ones(2, 4).double()
        ),
        "pair_weight must be .* got list": lambda: fwfm(X, [1.0, 2.0, 3.0]),
        "weight must have x's dtype.*float16": lambda: conv_topk(X, WEIGHT.half(), k=1),
        "field_sizes must list the fields in order, got a set": lambda: lookup(
            IDS, X[0], field_sizes={1, 2, 3}
        ),
        "k must be a sequence": lambda: fastfm.nn.CCPMStack(10, (4,), (3,), k=3),
        "k must be an int, got 1.0": lambda: conv_topk(X, WEIGHT, k=1.0),
        r"padding must be an int, got \(1, 0\)": lambda: conv_topk(X, WEIGHT, k=1, padding=(1, 0)),
        "x must be .* got a torch.complex64": lambda: kmax_pool(X.cfloat(), 1, 1),
    },
    ValueError: {
        r"x must be \[B, F, D\], got shape \[3, 4\]": lambda: fm(X[0]),
        r"x must be \[B, F, D\], got shape \[2, 3, 3, 4\]": lambda: fm(lookup(IDS, ones(5, 3, 4))),
        r"linear must be \[V\] or \[V, 1\], got shape \[5, 2\]": lambda: fm(LOOKUP, ones(5, 2)),
        "linear must have x's 2 samples, got 1": lambda: fm(X, lookup(IDS[:1], ones(5))),
        "linear is as long as x's tables together": lambda: fm(lookup(IDS, list(ones(3, 2, 4))), ones(6)),
        "x's table must be on cpu like x's ids, got meta": lambda: fm(lookup(IDS, ones(5, 4, device="meta"))),
        "weight must be on cpu like x, got meta": lambda: conv_topk(X, WEIGHT.to("meta"), k=1),
        r"first must have shape \[2, 4\], got \[2, 5\]": lambda: pairwise_dot(X, first=ones(2, 5)),
        "order must be one of .*'tril'.*got 'upper'": lambda: pairwise_dot(X, order="upper"),
        r"pair_weight must have shape \[3\], got \[3, 3\]": lambda: fwfm(X, ones(3, 3)),
        r"x must be \[B, F, F, D\], got shape \[2, 3, 4\]": lambda: ffm(X),
        r"F = 3 fields, got \[4\]": lambda: ffm(LOOKUP),
        r"F = 3 fields, got \[2, 4\]": lambda: ffm(ones(2, 3, 2, 4)),
        "reduce must be one of .*got 'sum'": lambda: ffm(ones(2, 3, 3, 4), reduce="sum"),
        "linear needs reduce=.all., got 'pair'": lambda: ffm(lookup(IDS, ones(5, 6)), ones(5), reduce="pair"),
        r"weight must have shape \[2, 1, 3, 1\], got \[2, 1, 3, 3\]": lambda: conv_topk(
            X, ones(2, 1, 3, 3), k=1
        ),
        r"weight must have shape \[2, 5, 3, 1\]": lambda: conv_topk(ones(2, 5, 3, 4), WEIGHT, k=1),
        r"weight must be \[C_out, 1, height, 1\], got shape \[2, 3\]": lambda: conv_topk(X, ones(2, 3), k=1),
        r"bias must have shape \[2\], got \[3\]": lambda: conv_topk(X, WEIGHT, ones(3), k=1),
        "k must be at most the column's length, 1, got 2": lambda: conv_topk(X, WEIGHT, k=2, padding="valid"),
        "activation must be one of .*got 'gelu'": lambda: conv_topk(X, WEIGHT, k=1, activation="gelu"),
        "padding must be one of .*got 'wide'": lambda: conv_topk(X, WEIGHT, k=1, padding="wide"),
        "padding must be at least 0, got -1": lambda: conv_topk(X, WEIGHT, k=1, padding=-1),
        "stride must be at least 1, got 0": lambda: conv_topk(X, WEIGHT, k=1, stride=0),
        "dilation must be at least 1, got 0": lambda: conv_topk(X, WEIGHT, k=1, dilation=0),
        "k must be at most the column's length, 3, got 4": lambda: kmax_pool(X, 4, 1),
        "k must be at least 1, got 0": lambda: kmax_pool(X, 0, 1),
        r"dim must be an axis of x.*\[2, 3, 4\], got 3": lambda: kmax_pool(X, 1, 3),
        "order must be one of .*got 'sorted'": lambda: kmax_pool(X, 1, 1, order="sorted"),
        "sparse must be one of": lambda: lookup(IDS, X[0], sparse=[True] * 3),
        "padding_idx must fit in int64": lambda: lookup(IDS, X[0], padding_idx=2**64 - 1),
        "at most 16,384 fields in an op on pairs, got 20,000": lambda: pairwise_dot(ones(1, 20_000, 1)),
        "padding must be one of .*got 'x'": lambda: fastfm.nn.ConvTopK(1, 2, 3, 1, padding="x"),
        "num_layers must be at least 1, got 0": lambda: kmax_schedule(10, 0),
        "backend must be one of .*got 'cuda'": lambda: fastfm.backend("cuda").__enter__(),
    },
}


@pytest.mark.parametrize(("error", "message"), [(error, each) for error in MISUSE for each in MISUSE[error]])
def test_misuse(error, message):
    with pytest.raises(error, match=message):
        MISUSE[error][message]()


def test_table_freed_as_fsdp_frees_it(device):
    table = ones(5, 4, device=device)
    x = lookup(IDS.to(device), table)
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="shard the module that holds both the lookup and the op"):
        fm(x)


def test_table_freed_between_forward_and_backward(kernel_device):
    table = ones(5, 4, device=kernel_device, requires_grad=True)
    result = fm(lookup(IDS.to(kernel_device), table)).sum()
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="shard the module that holds both the lookup and the op"):
        result.backward()


def test_table_replaced_under_a_lookup(device):
    table = ones(5, 4, device=device)
    x = lookup(4 * IDS.to(device), table)
    table.data = ones(2, 4, device=device)
    with pytest.raises(ValueError, match=r"had shape \[5, 4\].*now has \[2, 4\]"):
        fm(x)


def test_lazy_tensors_count_by_their_value(kernel_device):
    x = torch.tensor([[1.0, 3, 2]], device=kernel_device, requires_grad=True)
    assert kmax_pool(torch._neg_view(x), 1, 1).item() == -1
    one, x = ones(1, 1, device=kernel_device), x[:, :, None]
    for grad, sign in ((torch._neg_view(one), -1), (one.to_sparse(), 1)):
        assert torch.autograd.grad(bi_interaction(x), x, grad)[0].flatten().tolist() == [
            5 * sign,
            3 * sign,
            4 * sign,
        ]
    assert not torch.autograd.grad(bi_interaction(x).sgn().sum(), x)[0].any()  # a gradient with no memory


def test_table_sharded_as_fsdp_shards_it():
    from torch import distributed
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        table = DTensor.from_local(ones(5, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
        with pytest.raises(ValueError, match="shard the module that holds both the lookup and the op"):
            fm(lookup(IDS, table))
    finally:
        distributed.destroy_process_group()


def test_one_table_cast_under_a_lookup(device):
    tables = [torch.nn.Embedding(5, 4, device=device) for _ in range(3)]
    x = lookup(IDS.to(device), tables)
    tables[1].bfloat16()
    with pytest.raises(TypeError, match="must keep one dtype"):
        x.dense()
