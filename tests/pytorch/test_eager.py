import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import fastfm
from tests.pytorch.everything import DIM, SIZES, assert_agree, gradients, run, sample

MATRIX_PRODUCTS = {"pairwise_dot", "fwfm", "bilinear", "cin", "CCPMStack", "ConvTopK", "Conv2dSame"}


def test_autocast(model, device):
    inputs = sample(6, device)
    for tensor in (*model.to(device).parameters(), *inputs[2:]):  # so that both runs select the same values
        tensor.detach().copy_(tensor.bfloat16())
    expected = model(*inputs)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = model(*inputs)
    for name, output in outputs.items():
        assert output.dtype == (torch.bfloat16 if name in MATRIX_PRODUCTS else torch.float32), name
    # A second layer selects among rounded values, so the stack's gradients may take other paths.
    for results in (outputs, expected):
        results |= gradients(results | {"CCPMStack": 0 * results["CCPMStack"]}, model, inputs)
    for name, result in outputs.items():
        assert name in MATRIX_PRODUCTS or result.dtype == torch.float32, name
        assert (result - expected[name]).norm() <= 2**-5 * expected[name].norm(), (
            name
        )  # bfloat16 keeps 8 bits


def test_inference_mode_then_training(model, device):
    model.to(device)
    fastfm.lookups.planning.cached_layout.cache_clear()  # so that inference mode fills each cache first
    inputs = sample(6, device)
    with torch.inference_mode():
        outputs = model(*(each.clone() for each in inputs))
    trained = run(model, model, inputs)
    assert_agree(outputs, {name: trained[name] for name in outputs})


def test_checkpointing(model, device):
    inputs = sample(6, device)
    expected = run(model.to(device), model, inputs)
    assert_agree(run(lambda *x: checkpoint(model, *x, use_reentrant=False), model, inputs), expected)


def test_checkpointing_a_function_of_a_lookup(model, device):
    x = model.to(device).embedding(sample(6, device)[0])
    results = checkpoint(model.stack, x, use_reentrant=False), model.stack(x)
    assert_agree(*(torch.autograd.grad(y.sum(), model.embedding.weight) for y in results))


def test_reentrant_checkpointing_of_embeddings(model, device):
    x = sample(6, device)[3]
    checkpoint(model.to(device).stack, x, use_reentrant=True).sum().backward()
    assert_agree(x.grad, torch.autograd.grad(model.stack(x).sum(), x)[0])


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_cuda_graph_of_forward_and_backward(model, gpu, backend):
    model.to(gpu)
    static, stream, graph = sample(6, gpu), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with fastfm.backend(backend), torch.cuda.stream(stream):
        run(model, model, static)
        torch.cuda.set_sync_debug_mode("error")  # a failed capture would spoil later tests, so find out first
        try:
            run(model, model, static)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=stream):
            replayed = run(model, model, static)
        for _ in range(2):
            inputs = sample(6, gpu)
            with torch.no_grad():
                for target, source in zip(static, inputs, strict=True):
                    target.copy_(source)
            graph.replay()
            assert_agree(replayed, run(model, model, inputs))
    torch.cuda.synchronize()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_modules_and_lookups(model, duplicate):
    inputs = sample(6)
    assert_agree(duplicate(model)(*inputs), model(*inputs))
    x = model.embedding(inputs[0])
    twin = duplicate(x)
    assert twin.layout is x.layout
    assert torch.equal(twin.dense(), x.dense())


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("padding_idx", 0, False),
        ("padding_idx", (1, None), (True, None)),
        ("field_sizes", (3, 2), (3.0, 2.0)),
        ("bag_sizes", [1, 1], [True, 1.0]),
    ],
)
def test_an_equal_option_seen_earlier_excuses_no_wrong_type(name, good, bad):
    ids, table = torch.zeros(1, 2, dtype=torch.int64), torch.randn(5, DIM)
    fastfm.lookup(ids, table, **{name: good})
    with pytest.raises(TypeError, match=f"{name} must be an int"):
        fastfm.lookup(ids, table, **{name: bad})


def test_parametrized_tables_work():
    ids, table = sample(6)[0], nn.Embedding(max(SIZES), DIM)
    parametrize.register_parametrization(table, "weight", nn.Tanh())
    assert torch.equal(fastfm.lookup(ids, table).dense(), table(ids))
