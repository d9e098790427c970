"""The lookup: its options, its ids, and the gradients that go back to its tables."""

import numpy as np
import pytest
import torch
from torch import nn, ones, tensor

import fastfm
from fastfm import lookup, reference
from tests.ops.cases import OPS, Inputs, Kind, assert_near, assert_same, case, check, label, spare_compiling

ID_DTYPES = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
IDS, TABLE = ones(2, 3, dtype=torch.int64), ones(6, 4)


def numbered(rows, device, dtype=torch.float32):
    """A table whose row i is full of i + 1."""
    return torch.arange(1, rows + 1).to(device, dtype)[:, None].repeat(1, 8).requires_grad_()


@pytest.mark.parametrize("dtype", ID_DTYPES, ids=label)
def test_ids_of_any_integer_dtype(device, dtype):
    """Offsets pass what the narrow dtypes hold, and their largest id is not mistaken for -1."""
    top = min(torch.iinfo(dtype).max, 65_535)
    ids, table = tensor([[top, 0], [1, top]], dtype=dtype).to(device), numbered(2 * top + 2, device)
    result = lookup(ids, table, field_sizes=[top + 1] * 2, padding_idx=-1).dense()
    assert result[..., 0].tolist() == [[top + 1, top + 2], [2, 2 * top + 2]]
    result.sum().backward()
    assert table.grad[:, 0].nonzero().flatten().tolist() == [1, top, top + 1, 2 * top + 1]


@pytest.mark.parametrize("op", OPS[1:])
def test_narrow_ids_through_every_op(device, op):
    spare_compiling(device, op != "fm")
    check(device, case(op, Kind(padding=-1, ids=torch.int8)))


@pytest.mark.parametrize("convert", [list, iter, np.array, tensor, lambda each: tuple(np.array(each))])
def test_options_as_lists_arrays_or_tensors(convert):
    options = {"field_sizes": (2, 4), "padding_idx": (1, 0), "bag_sizes": (1, 2)}
    x = lookup(IDS, TABLE, **{name: convert(option) for name, option in options.items()})
    assert x.dense()[..., 0].tolist() == [[0, 2], [0, 2]]


@pytest.mark.parametrize(
    "container", [tuple, nn.ModuleList, lambda each: nn.ParameterList(t.weight for t in each)]
)
def test_tables_in_any_container(container):
    tables = [nn.Embedding(2, 4) for _ in range(3)]
    assert_same(lookup(IDS, container(tables)).dense()[0], torch.stack([table.weight[1] for table in tables]))


def test_shape_dtype_and_device():
    x = lookup(IDS, TABLE.double(), bag_sizes=[1, 2])
    assert (x.shape, x.dtype, x.device) == ((2, 2, 4), torch.float64, TABLE.device)


@pytest.mark.parametrize("count", [1, 2])
def test_each_use_reads_the_tables_as_they_are_then(device, count):
    tables = [nn.Parameter(numbered(3, device)) for _ in range(count)]
    x = lookup(tensor([[0, 2]], device=device), tables * (2 // count))
    assert x.dense()[0, :, 0].tolist() == [1, 3]
    tables[-1].detach().mul_(2)
    assert x.dense()[0, 1, 0] == 6
    tables[-1].data = numbered(3, device).detach() * 10  # a new address
    assert x.dense()[0, 1, 0] == 30


def test_one_lookup_feeds_an_op_and_an_mlp(device):
    def draw(t):
        call = case("fm", "everything")(t)
        x = call.arguments["x"]
        return lambda library=fastfm: (
            call(library) + (x.dense() if library is fastfm else reference.dense(x)).sum((1, 2))
        )

    check(device, draw)


@pytest.mark.parametrize("sparse", [False, True])
def test_nn_embedding_means_what_it_does_in_torch(device, sparse):
    table = nn.Embedding(4, 8, padding_idx=2, sparse=sparse, device=device)
    nn.init.normal_(table.weight)  # the padding row is read as stored
    ids = torch.randint(4, (5, 5), device=device)
    result, expected = lookup(ids, table).dense(), table(ids)
    assert_same(result, expected)
    gradient, wanted = (
        torch.autograd.grad(each.square().sum(), table.weight)[0] for each in (result, expected)
    )
    assert gradient.is_sparse == sparse
    assert_near(gradient, wanted, 1e-6)
    overruled = lookup(ids, table, sparse=not sparse).dense()
    assert torch.autograd.grad(overruled.sum(), table.weight)[0].is_sparse != sparse


@pytest.mark.parametrize("op", OPS)
def test_padding_hides_nan_in_its_value_and_in_unread_rows(device, op):
    spare_compiling(device, op not in ("dense", "fm"))

    def draw(t):
        call = case(op, Kind("shared", values=True, padding=0))(t)
        x = call.arguments["x"]
        x.values.detach()[x.ids == 0] = torch.nan
        for name in {"table0", "linear0"} & set(t.leaves):
            t.leaves[name].detach()[0] = torch.nan
        return call

    check(device, draw)


@pytest.mark.parametrize(
    ("table_dtype", "values_dtype"),
    [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)],
    ids=label,
)
def test_values_may_have_another_dtype(device, table_dtype, values_dtype):
    values = tensor([[0.5, 3]], dtype=values_dtype, device=device, requires_grad=True)
    result = fastfm.fm(
        lookup(tensor([[0, 1]], device=device), numbered(2, device, table_dtype), values=values)
    )
    result.sum().backward()
    assert (result.dtype, result.tolist(), values.grad.tolist()) == (table_dtype, [24], [[48, 8]])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("dtype", "hits"), [(torch.bfloat16, 320), (torch.float16, 2200)], ids=label)
def test_hot_row_does_not_stall_in_half_precision(device, dtype, hits, sparse):
    """Adding ones stops at 256 in bfloat16, and at 2,048 in float16."""
    table = numbered(2, device, dtype)
    lookup(
        ones(hits // 5, 5, dtype=torch.int64, device=device), table, sparse=sparse
    ).dense().sum().backward()
    gradient = table.grad.coalesce().to_dense() if sparse else table.grad
    assert gradient[:, 0].tolist() == [0, hits]


@pytest.mark.parametrize("count", [1, 3])
def test_sparse_gradient_survives_reuse_of_the_ids(device, count):
    ids, tables = tensor([[1, 2, 2]], device=device), [numbered(4, device) for _ in range(count)]
    lookup(ids, tables * (3 // count), sparse=True).dense().sum().backward()
    ids.zero_()
    assert sum(table.grad.to_dense() for table in tables)[:, 0].tolist() == [0, 1, 2, 0]


def test_sparse_gradient_names_no_row_for_padding(device):
    """Adam moves every row that a gradient names, even with zeros."""
    table = nn.Embedding(5, 8, padding_idx=1, sparse=True, device=device)
    lookup(tensor([[-1, 3, 1], [2, -1, 3]], device=device), table, padding_idx=-1).dense().sum().backward()
    assert table.weight.grad.coalesce().indices().tolist() == [[2, 3]]


@pytest.fixture
def cpu(device):
    if device.type != "cpu":
        pytest.skip("on a GPU a bad id ends the process; see ops/test_gpu.py")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", ["stacked", "per-field"])
@pytest.mark.parametrize("bad", [2, -1, 2**32, -(2**63)])
def test_bad_id_is_named_with_its_field(cpu, op, kind, bad):
    call = case(op, kind)(Inputs("cpu"))
    call.arguments["x"].ids[3, 1] = bad  # field 1 has two ids
    with pytest.raises(IndexError, match=f"id {bad} is outside field 1"):
        call()


@pytest.mark.parametrize(
    ("message", "run"),
    [
        ("id 6 is outside field 1", lambda: lookup(tensor([[0, 0, 6]]), TABLE, bag_sizes=[1, 2]).dense()),
        ("id -2 is outside field 0", lambda: lookup(tensor([[-2]]), TABLE, padding_idx=-1).dense()),
        ("id -1 is outside field 1", lambda: lookup(-IDS, TABLE, padding_idx=[-1, None, -1]).dense()),
        (f"id {2**64 - 1} is", lambda: lookup(tensor([[2**64 - 1]], dtype=torch.uint64), TABLE).dense()),
        ("id 1 is outside field 0", lambda: fastfm.fm(lookup(IDS, TABLE), ones(1))),
        ("id 9 is outside field 0", lambda: fastfm.pairwise_dot(lookup(tensor([[9]]), TABLE))),
        ("id 9 is outside field 0", lambda: lookup(tensor([[9]]), TABLE, values=torch.zeros(1, 1)).dense()),
    ],
)
def test_bad_id_is_never_ignored(cpu, message, run):
    with pytest.raises(IndexError, match=message):
        run()


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, r"ids must be an integer.*2\^24.*float32", {"ids": IDS.float()}),
        (TypeError, "ids must be an integer.*bool", {"ids": IDS.bool()}),
        (TypeError, "ids must be an integer.*ndarray", {"ids": IDS.numpy()}),
        (ValueError, r"ids must be \[B, F\], got shape \[3\]", {"ids": IDS[0]}),
        (TypeError, "table must be a float32.*int64", {"table": TABLE.long()}),
        (TypeError, "table must be a tensor, an nn.Embedding.*got Linear", {"table": nn.Linear(2, 2)}),
        (ValueError, r"table must be \[V, D\]", {"table": ones(2, 2, 2, 2)}),
        (ValueError, "one for each of 3 fields, got 2", {"table": [TABLE, TABLE]}),
        (ValueError, "rows of one width", {"table": [TABLE, TABLE, ones(6, 5)]}),
        (TypeError, "one dtype.*float32 and torch.float16", {"table": [TABLE, TABLE, TABLE.half()]}),
        (ValueError, "field_sizes add up to 7, but table has 6 rows", {"field_sizes": [2, 2, 3]}),
        (ValueError, "field_sizes must have an entry for each of 3 fields, got 2", {"field_sizes": [3, 3]}),
        (ValueError, "field_sizes must be at least 1, got 0", {"field_sizes": [3, 0, 3]}),
        (TypeError, "field_sizes must be an int, got 2.5", {"field_sizes": [2.5, 1, 1]}),
        (TypeError, "field_sizes must be a sequence of ints.*got 2", {"field_sizes": 2}),
        (ValueError, "field_sizes must match", {"table": [TABLE] * 3, "field_sizes": [2, 2, 2]}),
        (TypeError, "values must be a float32.*int64", {"values": IDS}),
        (ValueError, r"values must have ids' shape, \[2, 3\], got \[2, 1\]", {"values": ones(2, 1)}),
        (ValueError, "padding_idx must have an entry for each of 3 fields, got 1", {"padding_idx": [0]}),
        (TypeError, "padding_idx must be an int, got 0.5", {"padding_idx": 0.5}),
        (ValueError, "bag_sizes must add up to ids' 3 columns, got 4", {"bag_sizes": [2, 2]}),
        (ValueError, "pool must be one of.*got 'max'", {"pool": "max"}),
        (ValueError, "pool must have an entry for each of 3 fields, got 1", {"pool": ["sum"]}),
        (ValueError, "sparse must be one of.*got 'yes'", {"sparse": "yes"}),
        (ValueError, "by_partner needs 3 tables", {"by_partner": True}),
        (
            ValueError,
            "by_partner needs 3 tables of one shape",
            {"table": [TABLE, TABLE, TABLE[1:]], "by_partner": True},
        ),
    ],
)
def test_misuse(error, message, changes):
    with pytest.raises(error, match=message):
        lookup(**{"ids": IDS, "table": TABLE} | changes)
