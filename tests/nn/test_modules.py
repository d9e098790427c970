"""fastfm.nn against the same models written with torch's own layers."""

import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastfm
from fastfm import reference
from fastfm.nn import CCPMStack, Conv2dSame, ConvTopK, FactorizationMachine, FieldEmbedding, KMaxPooling
from tests.ops.cases import assert_near, assert_same, label

SIZES = (4, 2, 9, 4, 2)
OFFSETS = (0, 4, 6, 15, 19)


def assert_same_model(result, expected, parameters):
    parameters, grad = list(parameters), torch.randn_like(expected)
    assert_near(result, expected, 1e-12)
    gradients = (torch.autograd.grad(each, parameters, grad) for each in (result, expected))
    for number, (actual, wanted) in enumerate(zip(*gradients, strict=True)):
        assert_near(actual, wanted, 1e-12, f"parameter {number}")


def draw_ids(device):
    return torch.stack([torch.randint(size, (5,)) for size in SIZES], 1).to(device)


@pytest.mark.parametrize("shared", [False, True])
def test_field_embedding(device, shared):
    module = FieldEmbedding(dim=8, num_embeddings=9, num_fields=5) if shared else FieldEmbedding(SIZES, 8)
    ids = draw_ids(device)
    x = module.to(device)(ids)
    assert isinstance(x, fastfm.Lookup) and [type(child) for child in module.children()] == [nn.Embedding]
    assert_same(x.dense(), module.weight[ids if shared else ids + ids.new_tensor(OFFSETS)])


def test_field_embedding_passes_its_options_on():
    module = FieldEmbedding([2, 3], 4, padding_idx=-1, bag_sizes=[1, 3], pool="mean", sparse=True)
    result = module(torch.tensor([[-1, 0, 2, -1]]), torch.full((1, 4), 3.0)).dense()
    assert_near(result[0], torch.stack([torch.zeros(4), 1.5 * (module.weight[2] + module.weight[4])]), 1e-6)
    result.sum().backward()
    assert module.weight.grad.coalesce().indices().tolist() == [[2, 4]]


@pytest.mark.parametrize(("bias", "sparse"), [(True, False), (False, True)])
def test_factorization_machine(device, bias, sparse):
    model = FactorizationMachine(SIZES, 8, bias=bias, sparse=sparse).to(device, torch.float64)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    ids, values = draw_ids(device), torch.randn(5, 5, dtype=torch.float64, device=device)
    rows = ids + ids.new_tensor(OFFSETS)
    x = model.embedding.weight[rows] * values[..., None]
    expected = sum((x[:, i] * x[:, j]).sum(1) for i, j in itertools.combinations(range(5), 2))
    expected = expected + (model.linear.weight[rows, 0] * values).sum(1) + (model.bias if bias else 0)
    assert_same_model(model(ids, values), expected, model.parameters())
    model(ids, values).sum().backward()
    assert [table.weight.grad.is_sparse for table in (model.embedding, model.linear)] == [sparse] * 2


def test_factorization_machine_learns_what_no_linear_model_can():
    ids = torch.randint(2, (64, 2))
    labels = (ids[:, 0] ^ ids[:, 1]).float()
    model = FactorizationMachine([2, 2], 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(ids), labels).backward()
        optimizer.step()
    assert torch.equal(model(ids) > 0, labels.bool())


def test_conv_topk_module_loads_a_conv2d(device):
    options = {
        "k": 3,
        "activation": "relu",
        "padding": "full",
        "stride": 2,
        "dilation": 2,
        "order": "position",
    }
    conv, module = nn.Conv2d(2, 3, (3, 1)).double(), ConvTopK(2, 3, 3, **options, dtype=torch.float64)
    module.load_state_dict(conv.state_dict())
    x = torch.randn(5, 2, 5, 8, dtype=torch.float64)
    assert_near(
        module.to(device)(x.to(device)), reference.conv_topk(x, conv.weight, conv.bias, **options), 1e-12
    )


def test_kmax_pooling(device):
    x = torch.tensor([[2.0, 1, 3]], device=device)
    assert KMaxPooling(2, 1)(x).tolist() == [[3, 2]]
    assert KMaxPooling(2, -1, order="position")(x).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation", "zeros"),  # zeros: left, right, top, bottom
    [
        ((7, 6), 3, 1, 1, (1, 1, 1, 1)),
        ((7, 6), (4, 1), 1, 1, (0, 0, 1, 2)),
        ((7, 6), (3, 3), 2, 1, (0, 1, 1, 1)),
        ((7, 6), (2, 3), (1, 3), (3, 2), (1, 1, 1, 2)),
        ((8, 6), 1, 3, 1, (0, 0, 0, 0)),
        ((2, 2), 5, 1, 1, (2, 2, 2, 2)),
    ],
    ids=label,
)
def test_conv2d_same(size, kernel, stride, dilation, zeros):
    module = Conv2dSame(4, 6, kernel, stride, dilation=dilation, groups=2).double()
    x = torch.randn(2, 4, *size, dtype=torch.float64)
    expected = F.conv2d(F.pad(x, zeros), module.weight, module.bias, stride, 0, dilation, 2)
    assert expected.shape[2:] == tuple(
        math.ceil(n / step) for n, step in zip(size, module.stride, strict=True)
    )
    assert_same_model(module(x), expected, module.parameters())


def test_ccpm_with_k_7_7_3(device):
    embedding = FieldEmbedding([50] * 10, 11, std=1).to(device, torch.float64)
    stack = CCPMStack(10, (3, 4, 5), (3, 5, 7), k=(7, 7, 3), activation="relu").to(device, torch.float64)
    ids = torch.randint(50, (2, 10), device=device)
    expected = embedding.weight[ids + 50 * torch.arange(10, device=device)][:, None]
    for layer, k in zip(stack.layers, (7, 7, 3), strict=True):
        expected = F.conv2d(expected, layer.weight, layer.bias, padding="same").relu().topk(k, 2).values
    assert expected.shape == (2, 5, 3, 11)
    assert [layer.weight.shape[2] for layer in stack.layers] == [3, 5, 7]
    assert_same_model(stack(embedding(ids)), expected, [embedding.weight, *stack.parameters()])


def test_ccpm_of_the_paper(device):
    stack = CCPMStack(8, (2, 2), (3, 2), padding="full", order="position").to(device, torch.float64)
    expected = x = torch.randn(3, 8, 4, dtype=torch.float64, device=device, requires_grad=True)
    for layer, k in zip(stack.layers, (4, 3), strict=True):
        expected = reference.conv_topk(
            expected, layer.weight, layer.bias, k=k, padding="full", order="position"
        ).tanh()
    assert_same_model(stack(x), expected, [x, *stack.parameters()])


def test_modules_pickle_and_keep_their_state_names():
    model = nn.Sequential(FieldEmbedding(SIZES, 8), CCPMStack(5, [2], [3]))
    ids = draw_ids("cpu")
    expected = model(ids)
    assert_same(pickle.loads(pickle.dumps(model))(ids), expected)
    assert list(model.state_dict()) == ["0.embedding.weight", "1.layers.0.weight", "1.layers.0.bias"]
    assert set(FactorizationMachine(SIZES, 8).state_dict()) == {
        "bias",
        "embedding.embedding.weight",
        "linear.weight",
    }


@pytest.mark.parametrize(
    ("message", "run"),
    [
        ("either field_sizes, or num_embeddings and num_fields", lambda: FieldEmbedding(num_embeddings=9)),
        ("either field_sizes, or num_embeddings", lambda: FieldEmbedding(SIZES, 8, num_fields=5)),
        ("dim must be at least 1, got 0", lambda: FieldEmbedding(SIZES, 0)),
        ("pool must be one of", lambda: FieldEmbedding(SIZES, 8, pool="max")),
        (
            r"ids must be \[B, 5\], got shape \[5, 4\]",
            lambda: FactorizationMachine(SIZES, 8)(draw_ids("cpu")[:, 1:]),
        ),
        ("padding is Conv2dSame's to choose", lambda: Conv2dSame(1, 1, 3, padding=1)),
        ("activation must be one of", lambda: ConvTopK(1, 1, 3, 2, activation="gelu")),
        ("one entry per layer, got 2, 1 and 2", lambda: CCPMStack(10, (4, 4), (3,))),
        ("k must be at most the column's length, 4, got 5", lambda: CCPMStack(10, (4, 4), (3, 3), k=(4, 5))),
        ("x must have 10 fields", lambda: CCPMStack(10, (4,), (3,))(torch.ones(2, 9, 4))),
    ],
)
def test_misuse(message, run):
    with pytest.raises(ValueError, match=message):
        run()
