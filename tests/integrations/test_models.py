"""The peers' real models, fused against original."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import fastfm
from fastfm.dispatch.backends import backend_for
from tests.integrations.twins import assert_same, fused_copy, ops_of, outcome, small

# What each fused model must run. FuxiCTR keeps its own gather for the field that it averages,
# and RecBole for its sequences.
OPS = {
    "torchfm-FM": {"Fm"},
    "torchfm-FFM": {"Ffm"},
    "torchfm-DeepFM": {"Dense", "Fm"},
    "torchfm-NFM": {"Dense", "Fm"},
    "torchfm-FNFM": {"Dense", "Ffm"},
    "torchfm-PNN": {"Dense", "Pairwise"},
    "deepctr-DeepFM": {"Dense", "Fm"},
    "deepctr-NFM": {"Dense", "Fm"},
    "deepctr-PNN": {"Dense", "Pairwise"},
    "deepctr-CCPM": {"Dense", "ConvTopk"},
    "deepctr-ONN": {"Dense"},
    "fuxictr-DeepFM": {"Dense", "Fm", "Embedding"},
    "fuxictr-NFM": {"Dense", "Fm", "Embedding"},
    "fuxictr-PNN": {"Dense", "Pairwise", "Embedding"},
    "fuxictr-CCPM": {"Dense", "ConvTopk", "Embedding"},
    "rechub-DeepFM": {"Dense", "Fm"},
    "rechub-DeepFFM": {"Dense", "Ffm"},
    "torchrec-DLRM": {"Dense", "Pairwise"},
    "torchfm-OPNN": {"Dense", "PairMatrices"},
    "torchfm-xDeepFM": {"Dense", "Cin"},
    "torchfm-AFM": {"Dense", "Afm"},
    "deepctr-OPNN": {"Dense", "Pairwise", "PairMatrices"},
    "deepctr-xDeepFM": {"Dense", "Cin"},
    "deepctr-FiBiNET": {"Dense", "Bilinear"},
    "deepctr-AFM": {"Dense", "Afm"},
    "fuxictr-xDeepFM": {"Dense", "Cin", "Embedding"},
    "fuxictr-FiBiNET": {"Dense", "Bilinear", "Embedding"},
    "fuxictr-FmFM": {"Dense", "PairMatrices", "Embedding"},
    "fuxictr-HOFM": {"Dense", "Fm", "Hofm", "Embedding"},
    "fuxictr-FFM": {"Dense", "Ffm", "Embedding"},
    "fuxictr-AFM": {"Dense", "Afm", "Embedding"},
    "recbole-FM": {"Dense", "Fm", "Embedding"},
    "recbole-FFM": {"Dense", "Ffm"},
    "recbole-FwFM": {"Dense", "Pairwise", "Embedding"},
    "recbole-AFM": {"Dense", "Afm", "Embedding"},
    "recbole-OPNN": {"Dense", "Pairwise", "PairMatrices", "Embedding"},
    "recbole-xDeepFM": {"Dense", "Cin", "Embedding"},
    "rechub-FiBiNET": {"Dense", "Bilinear"},
}
# Interpreting Triton is slow, and other rules call the same ops in the same way.
NOT_INTERPRETED = set(list(OPS)[list(OPS).index("torchfm-OPNN") :]) - {"deepctr-xDeepFM", "deepctr-AFM"}
# These only reuse the layers above, so one backend will do.
ONE_TABLE_PER_FIELD = [f"deepctr-{name}" for name in ("AFN", "AutoInt", "FiBiNET", "xDeepFM")]
OTHERS = ["torchfm-DCN", "rechub-AFM", *(f"deepctr-{name}" for name in ("DCN", "DIFM", "IFM", "WDL"))]
ONE_PER_LIBRARY = ["torchfm-FFM", "deepctr-CCPM", "fuxictr-PNN", "rechub-DeepFM", "torchrec-DLRM"]
ONE_PER_LIBRARY += ["fuxictr-FmFM", "recbole-AFM"]


def assert_close(actual, expected):
    """Tighter than torch's default, because the gradients of these embeddings are small."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("label", OPS)
def test_outputs_gradients_and_training(label, device):
    interpreted = device.type == "cpu" and backend_for(torch.empty(0)) == "triton"
    if interpreted and label in NOT_INTERPRETED:
        pytest.skip("left to the other backends")
    original, draw = small(label, device, mixed=label not in ONE_TABLE_PER_FIELD)
    fused = copy.deepcopy(original)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (fused, original)]
    fastfm.fuse(fused)  # after its optimizer was made
    assert ops_of(copy.deepcopy(fused), *draw()) == OPS[label]  # a copy, for batch norm's sake
    start = copy.deepcopy(original.state_dict())
    for step in range(2 if interpreted else 32):
        arguments, labels = draw(), torch.rand(16, device=device).round()
        outputs = [model(*arguments).flatten() for model in (fused, original)]
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            (output - labels).square().mean().backward()
        if not step:
            assert_close(*outputs)
            assert_close(*([p.grad for p in each.parameters()] for each in (fused, original)))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(fused.state_dict(), original.state_dict())
    assert not all(torch.equal(start[name], value) for name, value in fused.state_dict().items())


@pytest.mark.parametrize("label", OTHERS + ONE_TABLE_PER_FIELD)
def test_other_models(label):
    original, draw = small(label, mixed=label not in ONE_TABLE_PER_FIELD)
    fused, arguments = fused_copy(original), draw()
    assert "Embedding" not in ops_of(fused, *arguments)
    assert_same(fused, original, arguments)


@pytest.mark.parametrize("label", ["deepctr-DeepFM", "fuxictr-FM", "rechub-DeepFM", "torchrec-DLRM"])
def test_single_valued_fields_alone(label):
    original, draw = small(label, mixed=False)
    fused, arguments = fused_copy(original), draw()
    assert "Embedding" not in ops_of(fused, *arguments)
    assert_same(fused, original, arguments)


@pytest.mark.parametrize("label", ONE_PER_LIBRARY)
def test_parameters_and_checkpoints_stay(label):
    (model, draw), (other, _) = small(label), small(label)
    before, cls = model.state_dict(keep_vars=True), type(model)
    report = fastfm.fuse(model)
    after, classes = model.state_dict(keep_vars=True), [type(module) for module in model.modules()]
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert isinstance(model, cls)

    assert fastfm.fuse(model) == report
    assert [type(module) for module in model.modules()] == classes

    for source, target in [(other, model), (model, small(label)[0])]:
        target.load_state_dict(source.state_dict())
        assert_same(target, source, draw())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
@pytest.mark.parametrize("label", ONE_PER_LIBRARY)
def test_copies_are_fused_and_independent(label, duplicate):
    original, draw = small(label)
    fused, arguments = fused_copy(original), draw()
    twin = duplicate(fused)
    for parameter in fused.parameters():
        parameter.detach().zero_()
    assert ops_of(twin, *arguments) == OPS[label]
    assert_same(twin, original, arguments)


@pytest.mark.parametrize(
    "label",
    [
        "torchfm-FM",
        "torchfm-FFM",
        "torchfm-xDeepFM",
        "deepctr-CCPM",
        "deepctr-AFM",
        "fuxictr-DeepFM",
        "fuxictr-HOFM",
        "recbole-FwFM",
        "rechub-DeepFM",
    ],
)
def test_fused_models_compile_whole(label):
    original, draw = small(label)
    fused, arguments = fused_copy(original), draw()
    torch.compiler.reset()
    nn.Module.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same(fused, original, arguments)


@pytest.mark.parametrize("label", ["torchfm-DeepFM", "deepctr-DeepFM"])
def test_fused_models_export(label):
    original, draw = small(label)
    exported = torch.export.export(fused_copy(original).eval(), draw()).module()
    assert_same(exported, original.eval(), draw())


@pytest.mark.parametrize(
    "label",
    [
        "torchfm-PNN",
        "torchfm-OPNN",
        "torchfm-AFM",
        "torchfm-xDeepFM",
        "deepctr-PNN",
        "deepctr-DeepFM",
        "deepctr-xDeepFM",
        "deepctr-AFM",
        "rechub-FiBiNET",
        "torchrec-DLRM",
    ],
)
def test_autocast_keeps_each_layers_dtype(label):
    original, draw = small(label, mixed=label not in ONE_TABLE_PER_FIELD)
    arguments, dtypes = draw(), []
    for model in (fused_copy(original), original):
        seen = {}
        for name, child in model.named_children():
            child.register_forward_hook(lambda _, x, y, name=name, seen=seen: seen.update({name: y.dtype}))
        with torch.autocast("cpu", torch.bfloat16):
            assert outcome(model, arguments)["output"].isfinite().all()
        dtypes.append(seen)
    assert dtypes[0] == dtypes[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dlrm_scripts_and_stays_fused():
    original, draw = small("torchrec-DLRM")
    fused, arguments = fused_copy(original), draw()
    torch.testing.assert_close(torch.jit.script(fused)(*arguments), original(*arguments))
    assert ops_of(fused, *arguments) == OPS["torchrec-DLRM"]
