"""What is particular to each library: its own training code, and options that its models leave unused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastfm
from tests.integrations.twins import DIM, SIZES, assert_same, fused_copy, ops_behind, small
from zoo.libraries import require


def test_deepctr_fit_with_its_regulariser():
    original, draw = small("deepctr-DeepFM", l2_reg_embedding=0.01, l2_reg_linear=0.01)
    fused, (X,), labels = fused_copy(original), draw(64), np.arange(64) % 2
    named = {name: X[:, start:end].numpy() for name, (start, end) in original.feature_index.items()}
    for model in (fused, original):
        model.compile("sgd", "binary_crossentropy")
        model.fit(named, labels, batch_size=16, epochs=2, verbose=0, shuffle=False)
    torch.testing.assert_close(fused.state_dict(), original.state_dict())
    np.testing.assert_allclose(fused.predict(named), original.predict(named), atol=1e-6)


def test_deepctr_sequence_model():
    inputs = require("deepctr_torch.inputs")
    history = inputs.SparseFeat("hist_item", 7, DIM, embedding_name="item")
    columns = [inputs.SparseFeat("item", 7, DIM), inputs.VarLenSparseFeat(history, 3, length_name="length")]
    original = require("deepctr_torch.models").DIN(columns, ["item"], init_std=0.1)
    X = torch.column_stack([torch.randint(7, (16, 4)), torch.randint(1, 4, (16,))]).float()
    assert_same(fused_copy(original), original, (X,))


def test_fuxictr_regulariser_still_finds_the_tables():
    fuxi_model, _ = small("fuxictr-DeepFM")
    options = dict(embedding_regularizer=0.5, net_regularizer=0.01, verbose=0, model_root="", metrics=[])
    original = require("fuxictr.pytorch.models").BaseModel(
        fuxi_model.embedding.embedding_layer._feature_map, **options
    )
    original.layers = fuxi_model
    assert torch.equal(fused_copy(original).regularization_loss(), original.regularization_loss())


@pytest.mark.parametrize(
    "options",
    [
        dict(flatten_emb=True),
        dict(feature_source="s1"),
        dict(feature_source=["s0"], feature_type=["numeric", "sequence"]),
    ],
    ids=str,
)
def test_fuxictr_field_selection(options):
    model, draw = small("fuxictr-FM")
    (inputs,) = draw()
    output = fused_copy(model.embedding)(inputs, **options)
    assert "Dense" in ops_behind(output)
    torch.testing.assert_close(output, model.embedding(inputs, **options))


def test_fuxictr_fields_that_stay():
    model, draw = small("fuxictr-FM")
    model.embedding.embedding_layer.embedding_layers["c2"] = nn.Embedding(SIZES[2], 2 * DIM)
    fused, (inputs,) = copy.deepcopy(model.embedding), draw()
    assert [entry.detail for entry in fastfm.fuse(fused).left] == [
        "field c2 differs from the first in width, dtype or device",
        "field a is not pooled by a plain MaskedSumPooling",
    ]
    assert_same(fused, model.embedding, (inputs, [], [], True))


def test_large_ids_beside_float_ones_keep_their_digits():
    kinds = require("torch_rechub.basic.features")
    features = [kinds.SparseFeature(name, 1, 1) for name in "ab"]
    layer, last = require("torch_rechub.basic.layers").EmbeddingLayer(features), 2**24 + 1
    layer.embed_dict["a"] = nn.Embedding.from_pretrained(torch.zeros(last + 1, 1))
    layer.embed_dict["a"].weight[last] = 1
    fastfm.fuse(layer)
    assert layer(dict(a=torch.tensor([last]), b=torch.zeros(1)), features)[0, 0] == 1


@pytest.mark.parametrize(
    ("module", "name", "arguments", "shape", "op"),
    [
        ("torch_rechub.basic.layers", "FFM", (4, True), (3, 4, 4, DIM), "Ffm"),
        ("deepctr_torch.layers", "KMaxPooling", (2, 1), (3, 4, DIM), "KmaxPool"),
        ("fuxictr.pytorch.layers", "KMaxPooling", (2, 1), (3, 4, DIM), "KmaxPool"),
    ],
)
def test_layers_on_their_own(module, name, arguments, shape, op, device):
    layer, x = (
        getattr(require(module), name)(*arguments),
        torch.randn(shape, device=device, requires_grad=True),
    )
    outputs = fused_copy(layer)(x), layer(x)
    assert ops_behind(outputs[0]) == {op}
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))


def test_convolution_variants():
    by_position, by_value = (
        require("fuxictr.pytorch.layers").KMaxPooling,
        require("deepctr_torch.layers").KMaxPooling,
    )
    same = require("deepctr_torch.layers.core").Conv2dSame
    variants = {
        "ConvTopk": [
            [nn.Conv2d(1, 2, (3, 1), dilation=2, bias=False), by_position(2, -2), nn.Sigmoid()],
            [nn.ZeroPad2d((0, 0, 1, 0)), nn.Conv2d(1, 2, (3, 1)), by_position(2, 2), nn.ReLU()],
            [same(1, 2, (4, 1), stride=(2, 1)), nn.ReLU(), by_value(2, 2), nn.Tanh()],
        ],
        "KmaxPool": [
            [nn.Conv2d(1, 2, (3, 3)), by_position(2, 2)],
            [nn.Conv2d(1, 2, (3, 1), padding=1), by_position(2, 2)],
            [nn.Conv2d(1, 2, (3, 1), stride=2), by_value(2, 2)],
            [nn.Conv2d(1, 2, (3, 1)), nn.GELU(), by_value(2, 2)],
            [nn.Conv2d(1, 2, (3, 1)), by_value(2, 3)],
        ],
    }
    x = torch.randn(3, 1, 9, DIM, dtype=torch.float64)
    for op, stacks in variants.items():
        for layers in stacks:
            original = nn.Sequential(*layers).double()
            fused = fused_copy(original)
            assert ops_behind(fused(x)) == {op}, original
            assert_same(fused, original, (x,))


def test_torchfm_id_past_its_field_raises():
    fused = fused_copy(small("torchfm-FM")[0])
    with pytest.raises(IndexError, match="id 5 is outside field 0"):
        fused(torch.tensor([[5, 0, 0, 0]]))


def test_sparse_tables_keep_sparse_gradients():
    model, draw = small("torchfm-FM")
    model.embedding.embedding.sparse = True
    fused, arguments = fused_copy(model), draw()
    gradients = [
        torch.autograd.grad(m(*arguments).sum(), m.embedding.embedding.weight)[0] for m in (fused, model)
    ]
    assert gradients[0].is_sparse
    torch.testing.assert_close(*(each.to_dense() for each in gradients))


@pytest.mark.parametrize("label", ["torchfm-FFM", "deepctr-CCPM"])
def test_data_parallel_replicas(label, gpu):
    original, draw = small(label, gpu, mixed=False)
    fused, arguments = fused_copy(original), draw()
    (replica,) = nn.parallel.replicate(fused, [0])
    output = replica(*arguments)
    assert "Embedding" not in ops_behind(output)
    torch.testing.assert_close(output, original(*arguments))
