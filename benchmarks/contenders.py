"""Making the zero-argument functions that a contest times."""

import itertools
from functools import partial

import torch

from benchmarks.workloads import ON_GPU


def rotating(function, inputs):
    """A contender that calls `function` with each of `inputs` in turn, so that caches do not flatter it."""
    turns = itertools.cycle(inputs)

    def contender():
        return function(next(turns))

    contender.period = len(inputs)
    return contender


def compiled(function, fullgraph=True):
    return torch.compile(function, fullgraph=fullgraph, dynamic=False)


def peer_forms(eager, index_select=None, fullgraph=True):
    """The forms, by name, of which the fastest is the best peer."""
    forms = {"eager": eager, "compiled": compiled(eager, fullgraph)}
    if index_select:
        forms |= {"index_select": index_select, "compiled index_select": compiled(index_select, fullgraph)}
    return forms


def op_peers(trial):
    if not trial.tables:
        return peer_forms(trial.peer)
    if not trial.workload.sparse:
        return peer_forms(trial.peer, partial(trial.peer, index_select=True))
    # Neither index_select nor Inductor gives a sparse gradient, so only what follows the gather is compiled.
    if trial.op == "per_field":
        return {"eager": trial.peer}
    interact = compiled(trial.task.peer)
    return {"eager": trial.peer, "compiled": lambda ids: interact(trial.gather(ids))}


def inputs_for(trial):
    """Enough different inputs that one has left the cache before it comes round again."""
    first = trial.new_input()
    count = min(max(2**27 // first.nbytes, 2), 32 if ON_GPU else 8)
    return [first, *(trial.new_input(seed) for seed in range(1, count))]
