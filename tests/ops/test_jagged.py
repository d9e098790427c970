"""Bags as people store them: offsets, `nn.EmbeddingBag` and `KeyedJaggedTensor`."""

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import fastfm
from fastfm import lookup
from tests.ops.cases import BAD_OFFSETS
from zoo.libraries import require

SIZES = (7, 4, 9)


def draw(batch=5, device="cpu", longest=6):
    """Each field's ids and offsets, and those of all the fields together."""
    lengths = torch.randint(longest, (len(SIZES), batch))
    ids = [
        torch.randint(size, (int(count),)).to(device)
        for size, count in zip(SIZES, lengths.sum(1), strict=True)
    ]
    starts = (lengths.cumsum(1) - lengths).to(device)
    return (
        list(zip(ids, starts, strict=True)),
        torch.cat(ids),
        nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(device),
    )


def bag_tables(device="cpu", **options):
    modes = ("sum", "mean", "mean")
    return nn.ModuleList(
        nn.EmbeddingBag(n, 8, mode=mode, device=device, **options)
        for n, mode in zip(SIZES, modes, strict=True)
    )


def with_gradients(result, tables):
    return result, [
        each.to_dense() for each in torch.autograd.grad(result.sin().sum(), list(tables.parameters()))
    ]


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"sparse": True}], ids=str)
@pytest.mark.parametrize("longest", [1, 6, 100])
def test_embedding_bags_mean_what_they_do_in_torch(device, options, longest):
    tables, (fields, ids, offsets) = (
        bag_tables(device, dtype=torch.float64, **options),
        draw(3, device, longest),
    )
    for table in tables:
        nn.init.normal_(table.weight)  # a padding row is skipped, whatever it holds
    expected = torch.stack([table(*field) for table, field in zip(tables, fields, strict=True)], 1)
    found = lookup(ids, tables, offsets=offsets.int()).dense()
    assert_close(with_gradients(found, tables), with_gradients(expected, tables))


def test_one_embedding_bag_for_stacked_fields_and_fixed_bags(device):
    table = nn.EmbeddingBag(5, 8, mode="mean", padding_idx=3, device=device)
    nn.init.normal_(table.weight)
    ids = tensor([[0, 1, 1, 2], [1, 1, 1, 1]], device=device)
    expected = torch.stack([table(ids[:, :2]), table(ids[:, 2:] + 2)], 1)
    assert_close(lookup(ids, table, field_sizes=[2, 3], bag_sizes=[2, 2]).dense(), expected)


def test_a_bag_longer_than_any_block(device):
    table = torch.ones(3, 8, device=device, requires_grad=True)
    ids, offsets = torch.arange(6000, device=device) % 3, tensor([0, 0, 5997, 6000], device=device)
    result = lookup(ids, table, offsets=offsets, num_fields=1).dense()
    result.sum().backward()
    assert result[:, 0, 0].tolist() == [0, 5997, 3] and table.grad[:, 0].tolist() == [2000] * 3


@pytest.mark.parametrize("weighted", [False, True])
def test_a_keyed_jagged_tensor_is_read_as_torchrec_reads_it(weighted):
    torchrec, keys, (_, ids, offsets) = require("torchrec"), ["a", "b", "c"], draw()
    configs = [
        torchrec.EmbeddingBagConfig(n, 8, name=key, feature_names=[key])
        for n, key in zip(SIZES, keys, strict=True)
    ]
    collection = torchrec.EmbeddingBagCollection(configs[::-1], is_weighted=weighted)
    weights = torch.rand(len(ids)) if weighted else None
    batch = torchrec.KeyedJaggedTensor(keys, ids, weights=weights, lengths=offsets.diff())
    pooled, by_key = collection(batch), collection.embedding_bags
    expected = torch.stack([pooled[key] for key in keys], 1)
    for tables in (by_key, [by_key[key] for key in keys]):
        assert_close(lookup(batch, tables).dense(), expected)
    with pytest.raises(ValueError, match=r"no table for the keys \['b', 'c'\]"):
        lookup(batch, {"a": by_key["a"]})


class OverBags(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.linear = bag_tables(), nn.ParameterList(torch.randn(size) for size in SIZES)

    def forward(self, ids, offsets):
        return fastfm.fm(lookup(ids, self.tables, offsets=offsets), self.linear)


@pytest.mark.parametrize("tracer", ["numba", "torch", "export"])
def test_one_graph_serves_any_batch_and_any_number_of_ids(tracer):
    model, first, second = OverBags(), draw(5)[1:], draw(8)[1:]
    if tracer == "export":
        shapes = [{0: torch.export.Dim.DYNAMIC}, {0: len(SIZES) * torch.export.Dim("batch", min=2) + 1}]
        traced = owner = torch.export.export(model, first, dynamic_shapes=shapes).module()
    else:
        torch.compiler.reset()
        traced, owner = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"), model
    with fastfm.backend("torch" if tracer == "export" else tracer):
        traced(*first)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(
                with_gradients(traced(*second), owner),
                with_gradients(model(*second), model),
                rtol=1e-4,
                atol=1e-4,
            )
        second[1][-1] -= 1
        with pytest.raises(IndexError):
            traced(*second)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_jagged_bags_in_onnx():
    onnxruntime, model, (_, ids, offsets) = require("onnxruntime"), OverBags().eval(), draw()
    require("onnxscript")
    proto = torch.onnx.export(model, (ids, offsets), verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    (served,) = session.run(None, {"ids": ids.numpy(), "offsets": offsets.numpy()})
    assert_close(torch.from_numpy(served), model(ids, offsets), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 9], [0, 1, 2], r"id 9 is outside field 1, which has ids 0 to 8 \(at ids\[1\]\)"),
        *(
            ([0, 1], bad, r"offsets must rise from 0 to the number of ids, 2, but offsets\[")
            for bad in BAD_OFFSETS
        ),
    ],
)
def test_bad_offsets_are_an_error_as_bad_ids_are(device, ids, offsets, message):
    if device.type != "cpu":
        pytest.skip("on a GPU they end the process")
    with pytest.raises(IndexError, match=message):
        fastfm.fm(lookup(tensor(ids), torch.ones(9, 2), offsets=tensor(offsets), num_fields=2))


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "give field_sizes or num_fields", {"num_fields": None}),
        (ValueError, r"F \* B \+ 1 entries for F = 2 fields, got 2", {"offsets": tensor([0, 1])}),
        (TypeError, "offsets must be an int32 or int64 tensor, got list", {"offsets": [0, 1, 2]}),
        (ValueError, "both must have one axis", {"ids": tensor([[0, 1]])}),
        (ValueError, "one axis needs offsets", {"offsets": None}),
        (ValueError, "offsets or bag_sizes, not both", {"bag_sizes": [1, 1]}),
        (ValueError, 'needs mode "sum" or "mean"', {"table": nn.EmbeddingBag(9, 2, mode="max")}),
        (ValueError, 'has mode "sum"', {"table": nn.EmbeddingBag(9, 2, mode="sum"), "pool": "mean"}),
        (ValueError, "two padding ids", {"table": nn.EmbeddingBag(9, 2, padding_idx=0), "padding_idx": 1}),
    ],
)
def test_misuse(error, message, changes):
    given = {"ids": tensor([0, 1]), "table": torch.ones(9, 2), "offsets": tensor([0, 1, 2]), "num_fields": 2}
    with pytest.raises(error, match=message):
        lookup(**given | changes)
