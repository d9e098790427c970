"""An `nn.Embedding` that does more than read its weight is called, whichever op takes the lookup."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import fastfm
from fastfm import reference
from tests.ops.cases import OPS, Kind, assert_near, case, check


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def with_own_forward(table):
    table.forward = lambda ids: 2 * nn.Embedding.forward(table, ids)


CHANGES = {
    "hook": lambda table: table.register_forward_hook(lambda module, ids, rows: 2 * rows),
    "pre-hook": lambda table: table.register_forward_pre_hook(lambda module, ids: (ids[0] // 2,)),
    "instance": with_own_forward,
    "subclass": lambda table: setattr(table, "__class__", Doubled),
    "pruned": lambda table: prune.l1_unstructured(table, "weight", 0.5),
    "max_norm": lambda table: setattr(table, "max_norm", 1.0),
    "by frequency": lambda table: setattr(table, "scale_grad_by_freq", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_result_is_that_of_calling_the_table(device, change):
    table, ids = nn.Embedding(9, 8, device=device), torch.randint(9, (5, 5), device=device)
    CHANGES[change](table)
    found = []
    for result in (lambda: fastfm.fm(fastfm.lookup(ids, table)), lambda: reference.fm(table(ids))):
        logits = result()
        found.append((logits, torch.autograd.grad(logits.sum(), list(table.parameters()))))
    torch.testing.assert_close(*found)


def test_backward_hooks_and_hooks_on_every_module_run():
    table, ids, seen = nn.Embedding(9, 8), torch.randint(9, (5, 5)), []
    with table.register_full_backward_pre_hook(lambda module, grads: seen.append(grads[0].shape)):
        fastfm.fm(fastfm.lookup(ids, table)).sum().backward()
    assert seen == [(5, 5, 8)]
    with nn.modules.module.register_module_forward_hook(lambda module, ids, rows: 2 * rows):
        assert torch.equal(fastfm.lookup(ids, table).dense(), 2 * table.weight[ids])


@pytest.mark.parametrize("op", OPS)
def test_every_op_over_called_tables_with_every_option(device, op):
    kind = Kind("repeated", values=True, padding="per_field", frozen_rows=True, bags=True)
    with nn.modules.module.register_module_forward_hook(lambda module, ids, rows: rows.sin()):
        check(device, case(op, kind))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_called_sparse_table_names_no_row_for_padding(compiled):
    table = Doubled(5, 8, sparse=True)
    gather = torch.compile(
        lambda ids: fastfm.lookup(ids, table, padding_idx=-1).dense(),
        backend="aot_eager",
        disable=not compiled,
    )
    gather(torch.tensor([[-1, 3], [2, -1]])).sum().backward()
    assert table.weight.grad.coalesce().indices().tolist() == [[2, 3]]


def test_a_called_table_survives_pytrees_compiling_and_export():
    embedding, ids = fastfm.nn.FieldEmbedding([3, 4], 8, std=1.0), torch.randint(3, (5, 2))
    model = nn.Sequential(embedding, fastfm.nn.KMaxPooling(2, 1))
    expected = 2 * model(ids)
    embedding.embedding.__class__ = Doubled
    assert_near(model[1](pytree.tree_map(lambda leaf: leaf, embedding(ids))), expected, 0)
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), expected, 0)
    assert_near(torch.export.export(model, (ids,)).module()(ids), expected, 0)


def test_what_a_called_table_cannot_do_is_named():
    table, ids = Doubled(9, 8), torch.randint(4, (5, 2))
    with pytest.raises(IndexError, match="id 4 is outside field 0"):
        fastfm.lookup(torch.full((1, 2), 4), table, field_sizes=[4, 5]).dense()
    with pytest.raises(ValueError, match="set its sparse to True"):
        fastfm.lookup(ids, table, sparse=True)
    table.register_forward_hook(lambda module, ids, rows: rows[..., :4])
    with pytest.raises(ValueError, match=r"must return shape \[5, 2, 8\]"):
        fastfm.lookup(ids, table).dense()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantised_table_is_named_as_one():
    table = torch.ao.nn.quantized.Embedding(9, 8)
    for given in (table, [table, table]):
        with pytest.raises(TypeError, match="table is quantised"):
            fastfm.lookup(torch.randint(9, (5, 2)), given)


def test_padding_is_no_use_of_row_0():
    ids = torch.tensor([[0, -1], [-1, -1]])
    counted, bounded = nn.Embedding(5, 8, scale_grad_by_freq=True), nn.Embedding(5, 8, max_norm=0.1)
    fastfm.lookup(ids, counted, padding_idx=-1).dense().sum().backward()
    fastfm.lookup(ids.where(ids < 0, 3), bounded, padding_idx=-1).dense()
    assert counted.weight.grad[0].tolist() == [1] * 8 and bounded.weight[0].norm() > 0.2


def test_a_profilers_hooks_on_every_module_refuse_nothing():
    ids, table = torch.randint(9, (5, 2)), nn.Embedding(9, 8)
    with FlopCounterMode(display=False):
        fastfm.fm(fastfm.lookup(ids, table, sparse=True)).sum().backward()
        assert fastfm.lookup(ids, nn.EmbeddingBag(9, 8)).dense().shape == (5, 2, 8)
    assert table.weight.grad.is_sparse
