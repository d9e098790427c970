"""A model with its optimizer: one training step, and that step replayed from a CUDA graph."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastfm import models, optim
from fastfm.common.torch_internals import is_intercepted
from fastfm.dispatch.backends import can_be_captured, whole_step_code
from fastfm.optim.base import Optimizer
from fastfm.train.examples import Examples
from fastfm.train.network import is_table, lengthened, tables
from fastfm.train.objectives import LogLoss

Moments = dict[tuple[str, str], dict[str, Tensor]]  # by optimizer and parameter name

# With the learning rate that each starts from.
OPTIMIZERS: dict[str, tuple[Callable[..., Optimizer], float]] = {
    "adam": (optim.Adam, 1e-3),
    "adagrad": (optim.Adagrad, 0.02),
    "sgd": (optim.SGD, 0.5),
    "ftrl": (functools.partial(optim.FTRL, beta=1e-3), 0.05),  # beta: about one row's share of a gradient
}

_WARM_UP_STEPS = 3
_STEPS_FOR_A_GRAPH = 16
_turns: dict[torch.device, threading.RLock] = {}


def prefers_sparse(rows: int, lookups: float) -> bool:
    """Whether to update only the rows of a batch's `lookups`, rather than sweep the table.

    The two cost about the same at 3 rows a look-up. The switch comes sooner because dense Adam keeps
    moving a rare value's row long after its batch, which overfits a long tail.
    """
    return rows > lookups


def adam_rate(distance: float, steps: int, fields: float, growth: float = 1) -> float:
    """A rate at which `steps` can move a logit by `distance`, and no lower than the usual one.

    Adam moves each weight by about its rate a step, so that at the usual rate small data ends half trained.
    Batches that have had a `growth` make fewer and less noisy steps, which can be longer.
    """
    return min(max(min(distance / steps, 0.1) / fields, OPTIMIZERS["adam"][1] * growth**0.5), 0.03)


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: str,
        learning_rate: float | None,
        l2: float,
        sparse: bool,
        l1: float = 0.0,
    ) -> None:
        self.model, self.rule, self.l2, self.sparse = model, optimizer, l2, sparse
        self.tables = tables(model)
        for table in self.tables:
            table.sparse = sparse
        held = [table.weight for table in self.tables]
        others = [each for each in model.parameters() if not is_table(model, each)]
        # On embeddings, which start small, l1 would end at zeros from which no gradient leads away.
        groups: list[dict[str, Any]] = [
            {"params": held[:1] if l1 else held, "weight_decay": l2 if sparse else 0.0},
            {"params": held[1:] if l1 else [], "weight_decay": l2 if sparse else 0.0, "l1": l1},
            {"params": [each for each in others if each.ndim > 1], "weight_decay": l2},
            {"params": [each for each in others if each.ndim == 1], "weight_decay": 0.0},
        ]
        kind, default_rate = OPTIMIZERS[optimizer]
        self.optimizer: Any = kind(
            [group for group in groups if group["params"]], lr=learning_rate or default_rate
        )

    def step(self, batch: Examples, batch_size: int) -> Tensor:
        """Train on `batch`, and return its summed loss. A short last batch takes a shorter step."""
        with torch.enable_grad():
            loss = batch.total_loss(self.model(*batch.inputs.arguments))
            (loss / batch_size).backward()
        if self.l2 and not self.sparse:
            self._decay_touched_rows(batch.inputs.ids)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def _decay_touched_rows(self, ids: Tensor) -> None:
        """What a sparse update does, so that `l2` means the same whichever kind is faster."""
        first = self.tables[0].weight
        touched = first.new_zeros(len(first), 1).index_fill_(0, ids.flatten().long(), self.l2)
        for table in self.tables:
            assert table.weight.grad is not None
            table.weight.grad.addcmul_(table.weight, touched)

    def moments(self) -> Moments:
        """The optimizer's state, for a later `resume`."""
        return {(self.rule, name): self.optimizer.state[each] for name, each in self.model.named_parameters()}

    def resume(self, moments: Moments) -> None:
        """Go on from the same kind of optimizer's state, though the tables may have grown since."""
        for name, parameter in self.model.named_parameters():
            self.optimizer.state[parameter] = {
                key: lengthened(value, len(parameter)) if value.ndim else value
                for key, value in moments.get((self.rule, name), {}).items()
            }

    @contextmanager
    def undoing_failure(self, rows: Tensor) -> Iterator[None]:
        """On an error, put back all that steps which touch only these table `rows` have changed."""
        kept = []
        for parameter in self.model.parameters():
            by_row = self.sparse and is_table(self.model, parameter)
            for tensor in (parameter.detach(), *self.optimizer.state[parameter].values()):
                where = rows if by_row and tensor.ndim else ...
                kept.append((tensor, where, tensor[where].clone()))
        try:
            yield
        except BaseException:
            for tensor, where, before in kept:
                tensor[where] = before
            self.optimizer.zero_grad()
            raise


def whole_step(
    learner: Learner, examples: Examples, batch_size: int
) -> Callable[[Tensor, Tensor], None] | None:
    """`learner.step` on some rows as one compiled call, if there is one: for FM and FFM, updated by row."""
    model, ids = learner.model, examples.inputs.ids
    is_plain = type(model) in (models.FM, models.FFM) and not any(map(is_intercepted, model.modules()))
    code = whole_step_code(ids) if is_plain and learner.sparse and examples.inputs.offsets is None else None
    if code is None or not all(
        each.requires_grad and each.dtype is torch.float32 for each in model.parameters()
    ):
        return None
    parameters = [*(table.weight for table in learner.tables), model.get_parameter("bias")]
    return code.WholeStep(
        [code.Trained(*learner.optimizer.row_state(each)) for each in parameters],
        code.Examples(ids, examples.labels, examples.weights, isinstance(examples.objective, LogLoss)),
        batch_size,
        rule=learner.optimizer.rule,
        field_aware=type(model) is models.FFM,
    )


class Stepper:
    """Steps on rows of `examples` with no wait for the device. `loss` gathers their summed losses there."""

    def __init__(self, learner: Learner, examples: Examples, batch_size: int, steps: int) -> None:
        self.learner, self.examples, self.batch_size = learner, examples, batch_size
        device = examples.inputs.ids.device
        dtype = torch.float32 if device.type == "mps" else torch.float64  # which Apple's GPUs lack
        self.loss = torch.zeros((), dtype=dtype, device=device)
        self.wants_graph = (
            can_be_captured(examples.inputs.ids)
            and examples.inputs.offsets is None  # the number of ids in bags differs by batch
            and steps >= _STEPS_FOR_A_GRAPH
            and not torch.are_deterministic_algorithms_enabled()
        )
        self.graph: torch.cuda.CUDAGraph | None = None
        self._rows = torch.zeros(batch_size, dtype=torch.int64, device=device)  # what the graph reads
        self._full_steps = 0
        self._whole_step = whole_step(learner, examples, batch_size) if steps >= _STEPS_FOR_A_GRAPH else None

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """Steps go inside this. Dropout acts here alone, and follows `seed`."""
        device = self.loss.device
        try:
            # A caller's autocast would keep using its first cast of each weight, whatever the steps did.
            with torch.autocast(device.type, enabled=False), _training_stream(device), _seeded(device, seed):
                self.learner.model.train()
                yield
        finally:
            self.learner.model.eval()
            self.graph = None  # left to the garbage collector, it could be freed during a later capture

    def __call__(self, rows: Tensor) -> None:
        if self._whole_step is not None and len(rows) == self.batch_size:
            return self._whole_step(rows, self.loss)
        if not self.wants_graph or len(rows) != self.batch_size:
            return self._run(rows)
        self._full_steps += 1
        if self._full_steps <= _WARM_UP_STEPS:  # these compile the kernels and make the optimizer's state
            return self._run(rows)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                self.graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
            ):
                self._run(self._rows)
        self._rows.copy_(rows)
        self.graph.replay()

    def _run(self, rows: Tensor) -> None:
        self.loss += self.learner.step(self.examples.take(rows), self.batch_size)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """torch's global generators are left as they were."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        (torch.default_generator if on_cpu else torch.get_device_module(device)).manual_seed(seed)
        yield


@contextmanager
def _training_stream(device: torch.device) -> Iterator[None]:
    """Graphs cannot be captured on the default stream, and should warm up on the stream of the capture."""
    if device.type != "cuda":
        yield
        return
    # Fits in threads take turns: a capture owns the GPU's side stream and its random generator.
    with _turns.setdefault(device, threading.RLock()):
        outer, stream = torch.cuda.current_stream(device), _side_stream(device)
        stream.wait_stream(outer)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for good, as each stream keeps memory of its own
