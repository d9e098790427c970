"""What `fuse` does not recognise runs as before, and the report says why."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import fastfm
from fastfm.integrations import rules
from tests.integrations.twins import DIM, SIZES, assert_same, fused_copy, ops_of, small
from zoo.libraries import require


def reasons(report):
    return {entry.name: entry.detail for entry in report.left}


def doubled(module, arguments, output):
    return 2 * output


def test_no_peer_is_imported():
    peers = (
        "torchfm",
        "deepctr_torch",
        "fuxictr",
        "recbole",
        "torch_rechub",
        "torchrec",
        "pandas",
        "sklearn",
        "triton",
    )
    script = (
        "import sys, torch, fastfm; print(fastfm.fuse(torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1))));"
        f"assert not set({peers}) & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Nothing fused")


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got dict"):
        fastfm.fuse({})


def test_the_printed_report():
    model, _ = small("torchfm-FM")
    model.fm.register_forward_hook(doubled)
    assert str(fastfm.fuse(model)).splitlines() == [
        "fused  embedding: FeaturesEmbedding        lookup",
        "fused  linear: FeaturesLinear              lookup",
        "left   (model): FactorizationMachineModel  its fm was left, so its layers run one by one",
        "left   fm: FactorizationMachine            it has a hook",
    ]


def test_subclasses_and_patches(monkeypatch):
    machine = require("torchfm.layer").FactorizationMachine

    class Renamed(machine):
        pass

    class Scaled(machine):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = nn.ModuleDict(dict(renamed=Renamed(), scaled=Scaled(), patched=machine()))
    layers.patched.forward = torch.neg
    report = fastfm.fuse(layers)
    assert [entry.name for entry in report.fused] == ["renamed"]
    assert reasons(report) == dict(scaled="Scaled has its own forward", patched="its forward was replaced")
    assert (type(layers.scaled), type(layers.patched)) == (Scaled, machine)

    def newer(self, x, mask=None):
        return x

    monkeypatch.setattr(machine, "forward", newer)
    assert reasons(fastfm.fuse(machine())) == {"": "its forward was replaced"}
    newer.__module__ = machine.__module__
    assert "other arguments" in reasons(fastfm.fuse(machine()))[""]


def test_a_users_own_deepctr_model_keeps_its_gather():
    class Mine(require("deepctr_torch.models").DeepFM):
        def forward(self, X):
            return super().forward(X)

    model, _ = small("deepctr-DeepFM")
    model.__class__ = Mine
    report = fastfm.fuse(model)
    assert reasons(report) == {"": "Mine has its own forward"}
    assert {entry.name for entry in report.fused} == {"linear_model", "fm"}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "label",
    [
        *("torchfm-FM", "torchfm-FFM", "deepctr-CCPM", "deepctr-ONN"),
        *("fuxictr-DeepFM", "fuxictr-CCPM", "rechub-DeepFM", "torchrec-DLRM"),
        *("torchfm-xDeepFM", "torchfm-AFM", "rechub-FiBiNET", "fuxictr-AFM", "recbole-AFM", "recbole-FwFM"),
    ],
)
def test_a_hook_on_any_module_still_runs(label, when):
    pristine, draw = small(label)
    arguments = draw()
    for name, _ in pristine.named_modules():
        original, fused = (
            copy.deepcopy(pristine),
            fused_copy(pristine) if when == "after" else copy.deepcopy(pristine),
        )
        calls = {original: [], fused: []}
        for model, seen in calls.items():
            model.get_submodule(name).register_forward_hook(lambda *_, seen=seen: seen.append(1))
        if when == "before":
            fastfm.fuse(fused)
        torch.testing.assert_close(fused(*arguments), original(*arguments))
        assert calls[fused] == calls[original], name


@pytest.mark.parametrize("label", ["torchfm-FM", "deepctr-DeepFM", "fuxictr-DeepFM", "rechub-DeepFM"])
@pytest.mark.parametrize("option", [dict(max_norm=0.1), dict(scale_grad_by_freq=True)], ids=str)
def test_table_options_that_a_lookup_lacks(label, option):
    original, draw = small(label, mixed=False)
    vars(next(module for module in original.modules() if isinstance(module, nn.Embedding))).update(option)
    fused = copy.deepcopy(original)
    assert "max_norm or scale_grad_by_freq" in str(fastfm.fuse(fused))
    with torch.set_grad_enabled("max_norm" not in option):  # it rewrites the table between two reads
        arguments = draw()
        torch.testing.assert_close(fused(*arguments), original(*arguments))
    if "max_norm" not in option:
        assert_same(fused, original, arguments)


def test_a_table_replaced_after_fusing_is_the_one_read():
    original, draw = small("deepctr-DeepFM")
    fused = fused_copy(original)
    fused(*draw())
    fused.embedding_dict["c1"] = original.embedding_dict["c1"] = nn.Embedding(SIZES[1], DIM, padding_idx=1)
    assert_same(fused, original, draw())


def test_deepctr_max_bags():
    original, draw = small("deepctr-DeepFM")
    for columns in (original.dnn_feature_columns, original.linear_model.varlen_sparse_feature_columns):
        columns[-2] = columns[-2]._replace(combiner="max")
    fused = copy.deepcopy(original)
    reason = "field b pools by max, which a lookup does not"
    assert reasons(fastfm.fuse(fused)) == {"": reason, "linear_model": reason}
    arguments = draw()
    arguments[0][:, slice(*original.feature_index["b"])] = 1
    assert_same(fused, original, arguments)


def test_layers_that_only_look_fusable():
    fuxi = require("fuxictr.pytorch.layers")
    features = small("fuxictr-FM")[0].embedding.embedding_layer._feature_map
    layers = nn.ModuleList(
        [
            require("torchrec.modules.deepfm").FactorizationMachine(),
            require("deepctr_torch.layers").InnerProductLayer(reduce_sum=False),
            fuxi.InnerProductInteraction(4, "elementwise_product"),
            fuxi.FeatureEmbeddingDict(features, DIM),
        ]
    )
    classes = [type(layer) for layer in layers]
    report = fastfm.fuse(layers)
    assert not report.fused and [type(layer) for layer in layers] == classes
    words = "not the standard FM", "reduce_sum=False", "elementwise_product", "exact type"
    assert all(word in entry.detail for word, entry in zip(words, report.left, strict=True))


@pytest.mark.parametrize(
    ("label", "layer"),
    [
        ("torchfm-DCN", "CrossNetwork"),
        ("torchfm-AFN", "LNN"),
        ("torchfm-AutoInt", "AutomaticFeatureInteractionModel"),
        ("deepctr-DCN", "CrossNet"),
        ("deepctr-AutoInt", "InteractingLayer"),
        ("deepctr-FiBiNET", "SENETLayer"),
        ("fuxictr-DCN", "CrossNet"),
        ("fuxictr-FiBiNET", "SqueezeExcitation"),
        ("recbole-DCN", "DCN"),
        ("recbole-EulerNet", "EulerInteractionLayer"),
        ("rechub-FiBiNET", "SENETLayer"),
        ("torchrec-DLRM_DCN", "LowRankCrossNet"),
        ("fuxictr-AFM", None),
    ],
)
def test_the_report_names_the_interactions_that_were_left(label, layer):
    assert {entry.layer for entry in fastfm.fuse(small(label, mixed=False)[0]).left} == {layer} - {None}


def test_every_rule_names_a_class_that_exists():
    for rule in rules._RULES:
        module, _, name = rule.owner.rpartition(".")
        assert rules.class_name(getattr(require(module), name)) == rule.owner


def test_attention_dropout_keeps_torchs_mask():
    (layer, draw), (zoo_model, named) = small("torchfm-AFM"), small("fuxictr-AFM", dropouts=(0.5, 0.5))
    layer.afm.dropouts = 0.5, 0.5
    for original, arguments in [(layer, draw()), (zoo_model, named())]:
        fused = copy.deepcopy(original)
        assert "dropout on the attention" in str(fastfm.fuse(fused))
        assert_same(fused, original, arguments)
    assert "Afm" in ops_of(fused.eval(), *arguments)


def test_deepctr_attention_scores_are_never_stale():
    original, draw = small("deepctr-AFM")
    fused, arguments = fused_copy(original), draw()
    for model in (fused, original):
        model.eval()(*arguments)
    torch.testing.assert_close(fused.fm.normalized_att_score, original.fm.normalized_att_score)
    fused.train()(*draw())
    assert fused.fm.normalized_att_score is None


def test_an_edited_copy_of_a_zoo_model():
    def other_sum(self, field_wise_emb_list):
        return field_wise_emb_list[0].sum(1).sum(1, keepdim=True)

    def clamped(self, field_wise_emb_list):  # the same on small inputs
        rows, fields = field_wise_emb_list, range(self.num_fields)
        dots = [(rows[i][:, j] * rows[j - 1][:, i]).sum(1, keepdim=True) for j in fields for i in range(j)]
        return sum(dots).clamp(max=1000)

    for edited in (other_sum, clamped):
        model = small("fuxictr-FFM", mixed=False)[0].model
        model.__class__ = type("FFM", (type(model),), dict(ffm_interaction=edited, __module__=__name__))
        assert reasons(fastfm.fuse(model)) == {
            "": "its ffm_interaction differs from the one that fastfm knows"
        }


def test_a_zoo_model_with_its_own_pairs():
    original, draw = small("fuxictr-FmFM", mixed=False)
    original.model.triu_index = original.model.triu_index.flip(0)
    fused = copy.deepcopy(original)
    assert reasons(fastfm.fuse(fused)) == {"model": "it does not list every set of fields"}
    assert_same(fused, original, draw())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_and_transforms_get_the_original():
    original, draw = small("deepctr-CCPM", mixed=False)
    fused, arguments = fused_copy(original), draw()
    torch.testing.assert_close(torch.jit.trace(fused, draw())(*arguments), original(*arguments))

    layer, x = fused_copy(require("torchfm.layer").FactorizationMachine()), torch.randn(3, 4, DIM)
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(x), layer(x))
    torch.testing.assert_close(torch.func.vmap(layer)(x[None])[0], layer(x))
