"""The kernels' own assertion on ids, which the CPU's check otherwise gets ahead of under the interpreter."""

import dataclasses

import pytest
import torch

import fastfm
from fastfm.dispatch import definition
from tests.ops.cases import BAD_OFFSETS, KINDS, OPS, Inputs, case

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, test_gpu.py trips the real one")


@pytest.fixture(autouse=True)
def only_kernels_check(monkeypatch):
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(
        builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    )
    monkeypatch.setattr(definition, "check_ids", lambda x: None)
    with fastfm.backend("triton"), torch.no_grad():
        yield


def assert_reported(call, sample, column, bad):
    ids = call.arguments["x"].ids
    good, ids[sample, column] = int(ids[sample, column]), bad
    with pytest.raises(interpreter.InterpreterError, match="fastfm: an id is outside its field"):
        call()
    ids[sample, column] = good


@pytest.mark.parametrize("kind", [kind for kind in list(KINDS)[1:] if "jagged" not in kind])
def test_an_id_just_outside_its_field(kind):
    call = case("fm", kind, (3, 3, 2))(Inputs("cpu"))
    call()
    for field in call.arguments["x"].layout.fields:
        for bad in (field.size, -2 if call.arguments["x"].ids.is_signed() else 255):
            assert_reported(call, 2, field.start + field.width - 1, bad)


@pytest.mark.parametrize("kind", ["stacked", "per-field"])
@pytest.mark.parametrize("op", OPS)
def test_far_ids_are_reported_and_not_read(op, kind):
    """Reading any of them would crash the interpreter."""
    call = case(op, kind, (3, 3, 2))(Inputs("cpu"))
    for sample, bad in enumerate((2**40, -(2**63), 2**63 - 1)):
        assert_reported(call, sample, sample, bad)


@pytest.mark.parametrize("op", ["dense", "fm", "conv_topk"])
def test_every_program_checks_its_share(op):
    call = case(op, shape=(70, 3, 32), **({"k": 1, "filters": 1} if op == "conv_topk" else {}))(Inputs("cpu"))
    for sample in (0, 21, 22, 69):
        assert_reported(call, sample, 1, 2)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [([0, 9], [0, 1, 2], "an id is outside"), *(([0, 1], bad, "offsets must") for bad in BAD_OFFSETS)],
)
def test_jagged_bags_are_checked_and_not_overrun(ids, offsets, message):
    x = fastfm.lookup(torch.tensor(ids), torch.ones(9, 2), offsets=torch.tensor(offsets), num_fields=1)
    with pytest.raises(interpreter.InterpreterError, match=f"fastfm: {message}"):
        x.dense()
