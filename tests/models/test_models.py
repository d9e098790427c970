"""Each model against its formula, written with `fastfm.reference`."""

import pytest
import torch
from torch.testing import assert_close

from fastfm import models, reference
from fastfm.selfcheck.ids import field_offsets, random_ids

SIZES = (3, 5, 4, 6)
DIM = 4


def ccpm(model, x):
    for layer in model.stack.layers:
        x = reference.conv_topk(x, layer.weight, layer.bias, **layer.options)
    return model.mlp(x.flatten(1))


# Without the bias and the first-order term.
FORMULAS = {
    "FM": lambda model, x: reference.fm(x),
    "FFM": lambda model, x: reference.ffm(x.unflatten(2, (len(SIZES), DIM))),
    "FwFM": lambda model, x: reference.pairwise_dot(x) @ model.pair_weight,
    "NFM": lambda model, x: model.mlp(reference.bi_interaction(x)),
    "DeepFM": lambda model, x: reference.fm(x) + model.mlp(x.flatten(1)),
    "PNN": lambda model, x: model.mlp(torch.cat([x.flatten(1), reference.pairwise_dot(x)], 1)),
    "CCPM": ccpm,
}
every_model = pytest.mark.parametrize("name", models.__all__)


def randomised(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@every_model
def test_logits_and_gradients_follow_the_formula(name, device):
    model = randomised(getattr(models, name)(SIZES, DIM, device=device, dtype=torch.float64))
    ids = random_ids(SIZES, 5, "uniform", device=device)
    values = torch.rand(ids.shape, dtype=torch.float64, device=device)
    rows = ids + field_offsets(SIZES, device)
    expected = FORMULAS[name](model, model.embedding.weight[rows] * values[..., None]) + model.bias
    if name != "PNN":
        expected = expected + (model.linear.weight[rows, 0] * values).sum(1)
    logits = model(ids, values)
    assert_close(logits, expected)
    parameters = list(model.parameters())
    assert_close(*(torch.autograd.grad(each.square().sum(), parameters) for each in (logits, expected)))


@every_model
def test_a_shared_sparse_table_gives_the_same_logits(name):
    build = getattr(models, name)
    by_field = randomised(build(iter(SIZES), DIM))
    shared = build(dim=DIM, num_embeddings=sum(SIZES), num_fields=len(SIZES), sparse=True)
    shared.load_state_dict(by_field.state_dict())
    ids = random_ids(SIZES, 7, "uniform")
    logits = shared(ids + field_offsets(SIZES))
    assert_close(logits, by_field(ids))
    logits.sum().backward()
    tables = [module for module in shared.modules() if isinstance(module, torch.nn.Embedding)]
    assert all(table.weight.grad.is_sparse for table in tables)


@every_model
@pytest.mark.parametrize(("sizes", "batch"), [((3,), 2), (SIZES, 1), (SIZES, 0)])
def test_one_field_one_sample_or_none(name, sizes, batch):
    assert getattr(models, name)(sizes, DIM)(random_ids(sizes, batch, "uniform")).shape == (batch,)


def test_ccpm_without_a_first_order_term():
    model = randomised(models.CCPM(SIZES, DIM, linear=False, dtype=torch.float64))
    ids = random_ids(SIZES, 5, "uniform")
    assert not any(name.startswith("linear") for name in model.state_dict())
    assert_close(model(ids), ccpm(model, model.embedding.weight[ids + field_offsets(SIZES)]) + model.bias)
