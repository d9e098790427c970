import pytest
import torch
from torch import nn

import fastfm
from tests.pytorch.everything import DIM, SIZES, assert_agree, run, sample


@pytest.mark.parametrize("dynamic", [None, True])
def test_inductor_compiles_one_graph_for_every_batch_size(model, native, dynamic):
    compiled = torch.compile(model.to(native), fullgraph=True, dynamic=dynamic)
    first = sample(6, native)
    for tensor in [] if dynamic else first:
        torch._dynamo.mark_dynamic(tensor, 0)
    assert_agree(run(compiled, model, first), run(model, model, first))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (2, 9, 33):
            inputs = sample(batch, native)
            assert_agree(run(compiled, model, inputs), run(model, model, inputs))


def test_inductor_takes_options_as_arguments_with_dynamic_true(native):
    def score(ids, table, weight, sizes, k, dim):
        x = fastfm.lookup(ids, table, field_sizes=sizes, padding_idx=k)
        return fastfm.kmax_pool(fastfm.conv_topk(x, weight, k=k, padding=k, stride=dim), k, dim)

    compiled = torch.compile(score, fullgraph=True, dynamic=True)
    table, weight = torch.randn(sum(SIZES), DIM, device=native), torch.randn(2, 1, 3, 1, device=native)
    for batch, stance in [(6, "default"), (9, "fail_on_recompile")]:
        arguments = sample(batch, native)[0], table, weight, SIZES, 2, 2
        with torch.compiler.set_stance(stance):
            assert_agree(compiled(*arguments), score(*arguments))


def test_the_plain_backend_compiles_whole(model, native):
    compiled = torch.compile(model.to(native), fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in [(6, "default"), (9, "fail_on_recompile")]:
        inputs = sample(batch, native)
        with fastfm.backend("torch"), torch.compiler.set_stance(stance):
            assert_agree(run(compiled, model, inputs), run(model, model, inputs))


def test_compiled_inference_under_autocast(model, native):
    compiled = torch.compile(model.to(native), fullgraph=True, backend="aot_eager")
    inputs = sample(6, native)
    with torch.inference_mode(), torch.autocast(native.type, torch.bfloat16):
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


def test_a_lookup_enters_and_leaves_a_compiled_function(native):
    embedding = fastfm.nn.FieldEmbedding(SIZES, DIM, std=1.0, device=native)
    look = torch.compile(embedding, fullgraph=True, backend="aot_eager")
    score = torch.compile(fastfm.fm, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in [(6, "default"), (9, "fail_on_recompile")]:
        ids = sample(batch, native)[0]
        x = look(ids)
        assert len({x.layout, look(ids).layout}) == 1  # or each step would upload the layout again
        with torch.compiler.set_stance(stance):
            assert_agree(score(x), fastfm.reference.fm(embedding(ids)))


def test_a_forced_backend_recompiles():
    backends = []

    def spy(graph, inputs):
        backends.extend(node.args[3] for node in graph.graph.nodes if "fastfm" in str(node.target))
        return lambda x: [x]

    compiled = torch.compile(fastfm.fm, fullgraph=True, backend=spy)
    for name in ("torch", "triton"):
        with fastfm.backend(name):
            compiled(torch.randn(2, 3, 4))
    assert backends == ["torch", "triton"]


def test_sparse_lookups_train_under_inductor(native):
    eager, other = (fastfm.nn.FactorizationMachine(SIZES, DIM, sparse=True, std=0.5) for _ in range(2))
    other.load_state_dict(eager.state_dict())
    batches = [sample(batch, native)[0] for batch in (6, 6, 9, 11, 4)]
    for machine in (eager.to(native), torch.compile(other.to(native), dynamic=True)):
        optimizer = torch.optim.SGD(machine.parameters(), lr=0.01)
        for step, ids in enumerate(batches):
            optimizer.zero_grad()
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                machine(ids).square().mean().backward()
            optimizer.step()
    assert other.embedding.weight.grad.is_sparse and other.linear.weight.grad.is_sparse
    assert_agree(other.state_dict(), eager.state_dict())


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_bad_id_raises_from_a_compiled_graph(backend):
    compiled = torch.compile(nn.Sequential(fastfm.nn.FactorizationMachine(SIZES, DIM)), backend="aot_eager")
    with fastfm.backend(backend), pytest.raises(IndexError, match="id 3 is outside field 1"):
        compiled(torch.tensor([[0, 3, 0, 0]]))


def test_reduce_overhead_replays_cuda_graphs(model, gpu):
    compiled = torch.compile(model.to(gpu), fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    for _ in range(4):  # a warm-up, the recording, and replays
        torch.compiler.cudagraph_mark_step_begin()
        inputs = sample(6, gpu)
        assert_agree(run(compiled, model, inputs), run(model, model, inputs))
    assert counters["cudagraph_skips"] == skips
