import io

import pytest
import torch

import fastfm
from tests.pytorch.everything import DIM, SIZES, assert_agree, run, sample
from zoo.libraries import require


def export(model, inputs, **options):
    batch = {0: torch.export.Dim("batch", max=2**14)}
    return torch.export.export(model, inputs, dynamic_shapes=[batch] * len(inputs), **options)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_is_plain_aten_and_trains(model, native, strict):
    program = reloaded(export(model.to(native), sample(6, native), strict=strict))
    assert not [node.target for node in program.graph.nodes if "fastfm" in str(node.target)]
    exported, inputs = program.module(), sample(9, native)
    assert_agree(run(exported, exported, inputs), run(model, model, inputs))


def test_a_lookup_enters_and_leaves_an_exported_module(model):
    ids = sample(6)[0]
    look = reloaded(export(model.embedding, (ids,))).module()
    stack = torch.export.export(model.stack, (model.embedding(ids),)).module()
    ids = sample(6)[0]
    assert_agree(stack(look(ids)), model.stack(model.embedding(ids)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("bad", [SIZES[1], -2])
def test_an_exported_model_fails_on_an_id_of_another_field(bad):
    onnxruntime = require("onnxruntime")
    require("onnxscript")
    machine, ids = fastfm.nn.FactorizationMachine(SIZES, DIM, std=0.5, padding_idx=-1).eval(), sample(6)[0]
    ids[0, 1] = -1
    exported = export(machine, (ids,)).module()
    proto = torch.onnx.export(machine, (ids,), verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    assert_agree(exported(ids), machine(ids))
    assert_agree(torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0]), machine(ids))
    ids[3, 1] = bad
    with pytest.raises(IndexError):
        exported(ids)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"ids": ids.numpy()})


def test_a_sparse_model_exports():
    machine, ids = fastfm.nn.FactorizationMachine(SIZES, DIM, sparse=True, std=0.5), sample(9)[0]
    assert_agree(export(machine, (sample(6)[0],)).module()(ids), machine(ids))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_runs_without_fastfm(model):
    onnxruntime = require("onnxruntime")
    require("onnxscript")
    batch = {0: "batch"}
    inputs = tuple(each.detach() for each in sample(6))
    proto = torch.onnx.export(model.eval(), inputs, dynamic_shapes=[batch] * 4, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for size in (1, 9):
        inputs = sample(size)
        feed = {slot.name: x.detach().numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        expected = model(*inputs)
        assert_agree(
            dict(zip(expected, map(torch.from_numpy, session.run(None, feed)), strict=True)), expected
        )
