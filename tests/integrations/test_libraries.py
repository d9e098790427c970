"""What is particular to each library: its own training code, and options that its models leave unused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastfm
from tests.integrations.twins import DIM, SIZES, assert_same, fused_copy, ops_of, small
from zoo.libraries import require
from zoo.models import build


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
    fused = fused_copy(model.embedding)
    assert "Dense" in ops_of(fused, inputs, **options)
    torch.testing.assert_close(fused(inputs, **options), model.embedding(inputs, **options))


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
    assert ops_of(fused_copy(layer), x) == {op}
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
            assert ops_of(fused, x) == {op}, original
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
    assert "Embedding" not in ops_of(replica, *arguments)
    torch.testing.assert_close(output, original(*arguments))


@pytest.mark.parametrize(
    ("label", "options", "op"),
    [
        ("deepctr-FiBiNET", dict(bilinear_type="all"), "Bilinear"),
        ("deepctr-FiBiNET", dict(bilinear_type="each"), "Bilinear"),
        ("deepctr-xDeepFM", dict(cin_layer_size=(6, 4, 3), cin_activation="linear"), "Cin"),
        ("deepctr-xDeepFM", dict(cin_layer_size=(3, 5), cin_split_half=False), "Cin"),
        ("deepctr-OPNN", dict(kernel_type="num", use_inner=False), "Pairwise"),
        ("deepctr-OPNN", dict(kernel_type="vec"), "Dense"),
        ("deepctr-AFM", dict(afm_dropout=0.5), "Afm"),
        ("deepctr-AFM", dict(use_attention=False), "Fm"),
        ("fuxictr-FmFM", dict(kind="vectorized"), "PairMatrices"),
        ("fuxictr-HOFM", dict(order=4), "Hofm"),
        ("fuxictr-AFM", dict(use_attention=False), "Fm"),
        ("fuxictr-AFM", dict(dropouts=(0.0, 0.5)), "Afm"),
        ("recbole-AFM", dict(dropout_prob=0.5), "Afm"),
        ("recbole-FwFM", dict(dropout_prob=0.5), "Dense"),
        ("recbole-FwFM", dict(fields={1: ["c0", "c3"], 0: ["c1", "c2"]}), "Pairwise"),
        ("recbole-FFM", dict(fields={1: ["c0", "c3"], 0: ["c1", "c2"]}), "Ffm"),
        ("recbole-xDeepFM", dict(direct=True, cin_layer_size=[3, 5]), "Cin"),
    ],
    ids=str,
)
def test_options_of_the_interactions(label, options, op):
    original, draw = small(label, mixed=False, **options)
    fused, arguments = fused_copy(original), draw()
    assert op in ops_of(fused, *arguments)
    assert_same(fused, original, arguments)


@pytest.mark.parametrize(
    ("module", "name", "arguments", "op"),
    [
        *(
            ("fuxictr.pytorch.layers", name, (4, DIM, f"field_{kind}"), "Bilinear")
            for name in ("BilinearInteraction", "BilinearInteractionV2")
            for kind in ("all", "each", "interaction")
        ),
        ("torchfm.layer", "CompressedInteractionNetwork", (4, (3, 5), False), "Cin"),
        ("torchfm.layer", "OuterProductNetwork", (4, DIM, "num"), "Pairwise"),
        ("torch_rechub.basic.layers", "CIN", (4, (6, 4, 3)), "Cin"),
    ],
    ids=str,
)
def test_layers_with_weights_on_their_own(module, name, arguments, op):
    layer, x = getattr(require(module), name)(*arguments), torch.randn(3, 4, DIM)
    assert ops_of(fused_copy(layer), x) == {op}
    assert_same(fused_copy(layer), layer, (x,))


def test_torchrec_mean_bags_ignore_a_batchs_weights():
    original, draw = small("torchrec-DLRM", pooling="MEAN")
    fused, arguments = fused_copy(original), draw()
    assert ops_of(fused, *arguments) == {"Dense", "Pairwise"}
    assert_same(fused, original, arguments)


def test_torchfm_offsets_edited_in_place_are_followed():
    original, draw = small("torchfm-FM")
    fused, ids = fused_copy(original), draw()[0] % 2
    fused(ids)
    for model in (fused, original):
        model.linear.offsets[1] -= 1
    assert_same(fused, original, (ids,))


@pytest.mark.parametrize("label", ["deepctr-DeepFM", "deepctr-ONN", "fuxictr-FM", "rechub-DeepFM"])
@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 257), (torch.float16, 2049)], ids=str)
def test_ids_in_a_float_too_narrow_for_the_table(label, dtype, rows):
    def embed(size):
        model, arguments = build(label, (3, size), 2, (2,))
        fastfm.fuse(model)
        ids = torch.tensor([[0, rows - 1], [1, 0]], dtype=dtype)
        return model(*arguments(ids, dtype))

    assert embed(rows).isfinite().all()
    with pytest.raises(ValueError, match=f"ids arrive as {dtype}"):
        embed(rows + 1)


def test_deepctr_refuses_a_table_that_float32_cannot_address():
    model, draw = small("deepctr-DeepFM", mixed=False)
    model.embedding_dict["c1"] = nn.Embedding.from_pretrained(torch.zeros(1, DIM).expand(2**24 + 2, DIM))
    fastfm.fuse(model)
    with pytest.raises(ValueError, match="above 16,777,216, and a table has 16,777,218 rows"):
        model(*draw())


def test_recbole_refuses_buckets_in_too_narrow_a_float():
    layer = fused_copy(require("recbole.model.layers").FLEmbedding([3, 258], np.array([0, 3]), DIM))
    with pytest.raises(ValueError, match="above 256"):
        layer(torch.zeros(1, 2, 2, dtype=torch.bfloat16))
