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


def xdeepfm(model, x):
    maps = [x]
    for weight in model.cin:
        maps.append(reference.cin(x, maps[-1], weight))
    return torch.cat(maps[1:], 1).sum(2) @ model.output + model.mlp(x.flatten(1))


def afm(model, x):
    return reference.afm(x, model.attention_weight, model.attention_bias, model.projection) @ model.output


# Without the bias and the first-order term.
FORMULAS = {
    "FM": lambda model, x: reference.fm(x),
    "FFM": lambda model, x: reference.ffm(x.unflatten(2, (len(SIZES), DIM))),
    "FwFM": lambda model, x: reference.pairwise_dot(x) @ model.pair_weight,
    "NFM": lambda model, x: model.mlp(reference.bi_interaction(x)),
    "DeepFM": lambda model, x: reference.fm(x) + model.mlp(x.flatten(1)),
    "PNN": lambda model, x: model.mlp(torch.cat([x.flatten(1), reference.pairwise_dot(x)], 1)),
    "CCPM": ccpm,
    "xDeepFM": xdeepfm,
    "AFM": afm,
    "FmFM": lambda model, x: reference.bilinear(x, model.pair_weight),
    "HOFM": lambda model, x: torch.stack([reference.fm(x), reference.hofm(x, 3)], 1) @ model.output,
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


@pytest.mark.parametrize("name", ["NFM", "DeepFM", "PNN", "CCPM", "xDeepFM", "AFM"])
def test_dropout_acts_in_training_and_changes_no_key(name):
    plain, dropping = (
        randomised(getattr(models, name)(SIZES, DIM)),
        getattr(models, name)(SIZES, DIM, dropout=0.5),
    )
    dropping.load_state_dict(plain.state_dict())
    ids = random_ids(SIZES, 9, "uniform")
    assert not torch.allclose(dropping(ids), plain(ids))
    assert torch.equal(dropping.eval()(ids), plain(ids))
    with pytest.raises(ValueError, match="dropout must be a number from 0 to 1"):
        getattr(models, name)(SIZES, DIM, dropout=1.5)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_the_mlp_keeps_its_keys_and_can_be_sliced(dropout):
    mlp, x = models.DeepFM(SIZES, DIM, hidden=(5, 3), dropout=dropout).mlp.eval(), torch.randn(2, 16)
    assert list(mlp.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias", "4.weight"]
    assert mlp[:-2](x).shape == (2, 3) and mlp[:-2][0] is mlp[0]
    assert torch.equal(mlp[-2:](mlp[:-2](x)), mlp(x))


def test_untrained_fmfm_and_hofm_of_degree_two_are_the_fm():
    machine, ids = randomised(models.FM(SIZES, DIM)), random_ids(SIZES, 5, "uniform")
    for model in (models.FmFM(SIZES, DIM), models.HOFM(SIZES, DIM, degree=2)):
        model.load_state_dict(machine.state_dict(), strict=False)
        assert_close(model(ids), machine(ids))


@pytest.mark.parametrize(
    ("name", "options"),
    [("HOFM", dict(degree=1)), ("AFM", dict(attention=0)), ("xDeepFM", dict(channels=()))],
)
def test_sizes_that_cannot_work(name, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        getattr(models, name)(SIZES, DIM, **options)
