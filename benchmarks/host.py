"""The Python time of a call on the Triton backend, measured with no GPU: `python -m benchmarks.host`.

The tensors are tiny and on the CPU, and a launch does all but call the driver.
"""

import timeit

import torch

import fastfm
from fastfm.dispatch import definition
from fastfm.kernels.gpu import launch, selection, tensor_cores

FIELDS, DIM, BATCH = 39, 16, 8


def stub_the_device():
    def remember(kernel, programs, arguments, budget, device, signature):
        kernel._compiled[signature] = lambda *arguments: None, None, None, arguments

    launch.Kernel._launch_through_triton = remember
    launch.current_gpu, launch.current_stream = lambda: -1, lambda device: 0
    tensor_cores.architecture = lambda: 90
    selection._has_fast_doubles = lambda: True
    definition.check_ids = lambda x: None  # on a GPU the kernels do this


def both_passes(forward, leaves):
    grad = torch.ones_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, grad)


class Nothing(torch.autograd.Function):
    """The least that any op written in Python costs."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.new_empty(BATCH)

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros_like(ctx.saved_tensors[0])


def calls():
    sizes, ids = (20,) * FIELDS, torch.zeros(BATCH, FIELDS, dtype=torch.int64)
    table = torch.zeros(sum(sizes), DIM, requires_grad=True)
    tables = [torch.zeros(size, DIM, requires_grad=True) for size in sizes]
    stack = fastfm.nn.CCPMStack(FIELDS, (4, 4), (6, 5))
    model = fastfm.nn.FactorizationMachine(sizes, DIM, sparse=True)
    optimizer, grad = fastfm.optim.Adam(model.parameters()), torch.ones(BATCH)

    def through(op, **options):
        return lambda: op(fastfm.lookup(ids, table, field_sizes=sizes, **options))

    def step():
        model(ids).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return {
        "x * 2, for scale": both_passes(lambda: tables[0] * 2, tables[0]),
        "an empty autograd Function": both_passes(lambda: Nothing.apply(table), table),
        "fm": both_passes(through(fastfm.fm), table),
        "fm, sparse": both_passes(through(fastfm.fm, sparse=True), table),
        "pairwise_dot": both_passes(through(fastfm.pairwise_dot), table),
        "CCPMStack, two layers": both_passes(through(stack), [table, *stack.parameters()]),
        "dense() over 39 tables": both_passes(lambda: fastfm.lookup(ids, tables).dense(), tables),
        "FM step with sparse Adam": step,
        "x * 2, compiled": both_passes(torch.compile(lambda: tables[0] * 2), tables[0]),
        "fm, compiled": both_passes(torch.compile(through(fastfm.fm), fullgraph=True), table),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    stub_the_device()
    print("microseconds, forward plus backward")
    with fastfm.backend("triton"):
        for name, call in calls().items():
            print(f"{name:28}{min(timeit.repeat(call, number=100, repeat=40)) * 1e4:6.0f}")
