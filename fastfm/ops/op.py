"""What every op shares: the choice of backend, and the autograd Function over it.

An op's backend is the module of its name in `fastfm.kernels` or `fastfm.fallback`, with

    forward(outputs, *operands, options)                     fills every output
    backward(grad, outputs, gradients, *operands, options)   fills every gradient that is not None

`outputs` comes from the op's `allocate`: the result, then what the backward needs if there is to be one.
The fallback also has `evaluate(*operands, options)`: plain differentiable ATen on dense operands, for export.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastfm import rows
from fastfm.backends import backend_for
from fastfm.checks import is_autocasting
from fastfm.gather import Lookup
from fastfm.ops.library import register
from fastfm.ops.operands import Gradient, Operand, Structure, flatten, new_gradients, unflatten
from fastfm.scatter import RowGradients

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_SHARDED = (
    "{} is sharded or freed by FSDP, and fastfm needs it whole: "
    "shard the module that holds both the lookup and the op, not the embedding alone"
)


@functools.cache
def _backend_module(name: str, backend: str) -> ModuleType:
    return importlib.import_module(f"fastfm.{'kernels' if backend == 'triton' else 'fallback'}.{name}")


class Op:
    """One fused op.

    Args:
        name: of its backend modules.
        operands: their names, for error messages.
        options: the NamedTuple of its plain settings.
        allocate: `(*operands, options, dtype, saving_for)` to its uninitialised outputs, where
            `saving_for` is the backend that will run the backward, or None.
        evaluate: the fallback's.
        rereads_result: whether, under these options, the backward reads the result.
    """

    def __init__(
        self,
        name: str,
        operands: tuple[str, ...],
        options: Callable[..., tuple],
        allocate: Callable[..., list[Tensor]],
        evaluate: Callable[..., Tensor],
        rereads_result: Callable[[Any], bool] = lambda options: False,
    ) -> None:
        self.name, self.operands, self.options = name, operands, options
        self.allocate, self.evaluate, self.rereads_result = allocate, evaluate, rereads_result
        function = type(name.title().replace("_", ""), (_Function,), {})
        # Function.apply is a Python wrapper around this, for torch.func alone.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        self.traceable = register(self)

    def __call__(self, operands: tuple[Operand, ...], options: tuple, dtype: torch.dtype) -> Tensor:
        tensors, structure = flatten(operands)
        backend = backend_for(tensors[0])
        if torch.compiler.is_compiling():
            self._check_devices(operands, tensors)
            # Not is_exporting(), which torch 2.11 makes true inside torch.compile as well.
            if torch.compiler._is_exporting_flag:
                dense = [rows.read(x) if isinstance(x, Lookup) else x for x in operands]
                return self.evaluate(*dense, options).to(dtype)
            if torch.is_grad_enabled() and any(
                any(x.layout.sparse) for x in operands if isinstance(x, Lookup)
            ):
                # Inductor cannot return a sparse gradient.
                return self.uncompiled(operands, options, dtype)
            return self.traceable(tensors, structure, options, dtype, backend)
        if not _are_ordinary(tensors) and self._needs_dispatcher(operands, tensors):
            return self.traceable(tensors, structure, options, dtype, backend)
        if torch.is_grad_enabled():
            return self.apply((self, operands, structure, options, dtype, backend), *tensors)
        return self.forward(operands, options, dtype, backend, False)[0]

    @torch._disable_dynamo  # torch.compiler.disable, without importing the compiler until it is called
    def uncompiled(self, operands: tuple[Operand, ...], options: tuple, dtype: torch.dtype) -> Tensor:
        return self(operands, options, dtype)

    def forward(
        self, operands: Sequence[Any], options: tuple, dtype: torch.dtype, backend: str, saving: bool
    ) -> list[Tensor]:
        _refuse_resized(operands)
        outputs = self.allocate(*operands, options, dtype, backend if saving else None)
        has_work = outputs[0].numel() > 0
        # On a GPU the kernels check ids themselves, if any is launched.
        if backend == "torch" or outputs[0].is_cpu or not has_work:
            for operand in operands:
                if isinstance(operand, Lookup):
                    rows.check_ids(operand)
        if has_work:
            _run(_backend_module(self.name, backend).forward, outputs[0], outputs, *operands, options)
        return outputs

    def backward(
        self,
        grad: Tensor,
        outputs: Sequence[Tensor | None],
        operands: Sequence[Operand],
        options: tuple,
        backend: str,
        needs: Sequence[bool],
    ) -> list[Gradient]:
        _refuse_resized(operands)
        if grad.layout is not torch.strided or grad.is_neg() or grad._is_zerotensor():
            grad = grad.to_dense().clone()  # autograd's lazy forms, whose memory is not their value
        gradients = new_gradients(operands, needs)
        if grad.numel():
            _run(
                _backend_module(self.name, backend).backward,
                grad,
                grad,
                outputs,
                gradients,
                *operands,
                options,
            )
        else:
            for gradient in gradients:
                if isinstance(gradient, Tensor):
                    gradient.zero_()
        return gradients

    def refuse_second_derivative(self) -> None:
        # Raised on create_graph=True itself: later, a missing term could pass for a zero.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "fastfm's fused ops have no second derivative (create_graph=True); "
                "use the op of the same name in fastfm.reference"
            )

    def refuse_freed(self, tensors: Sequence[Tensor], operands: Sequence[Operand]) -> None:
        for tensor in tensors:
            if not tensor.untyped_storage().nbytes() and tensor.numel():
                raise ValueError(_SHARDED.format(self._name_of(tensor, operands)))

    def _needs_dispatcher(self, operands: Sequence[Operand], tensors: list[Tensor]) -> bool:
        """True for meta, fake, wrapper and lazy tensors, and under a tracer. Raises on unreadable ones."""
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(
                "fastfm's fused ops do not run under torch.func transforms; "
                "use the op of the same name in fastfm.reference"
            )
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace cannot record fastfm's kernels; "
                "use torch.export.export, or torch.onnx.export with dynamo=True"
            )
        self._check_devices(operands, tensors)
        needed = tensors[0].is_meta or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS)
        for tensor in tensors:
            if hasattr(tensor, "device_mesh"):
                raise ValueError(_SHARDED.format(self._name_of(tensor, operands)))
            if tensor.layout != torch.strided:
                raise TypeError(f"{self._name_of(tensor, operands)} must be strided, got {tensor.layout}")
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_neg():
                needed = True
            else:
                self.refuse_freed([tensor], operands)
        return needed

    def _check_devices(self, operands: Sequence[Operand], tensors: list[Tensor]) -> None:
        device = tensors[0].device
        for tensor in tensors[1:]:
            if tensor.device != device:
                raise ValueError(
                    f"{self._name_of(tensor, operands)} must be on {device} like "
                    f"{self._name_of(tensors[0], operands)}, got {tensor.device}"
                )

    def _name_of(self, tensor: Tensor, operands: Sequence[Operand]) -> str:
        for name, operand in zip(self.operands, operands, strict=True):
            if isinstance(operand, Lookup):
                parts = [("ids", operand.ids), ("values", operand.values)]
                for part, held in parts + [("table", table) for table in operand.tables]:
                    if held is tensor:
                        return f"{name}'s {part}"
            elif operand is tensor:
                break
        return name


def _are_ordinary(tensors: list[Tensor]) -> bool:
    """The quick test that nearly every call passes: plain tensors with memory, on one device, untraced."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    device, strided = tensors[0].device, torch.strided
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN_TYPES
            or tensor.device != device
            or tensor.layout is not strided
            or tensor.is_neg()
            or not tensor.untyped_storage().nbytes()
        ):
            return False
    return not (tensors[0].is_meta or torch._C._is_tracing())


def _refuse_resized(operands: Sequence[Operand]) -> None:
    """Ids are checked against the sizes that a lookup was made with, and `.data =` can change a table's."""
    for x in operands:
        if isinstance(x, Lookup):
            for table, shape in zip(x.tables, x.layout.table_shapes, strict=True):
                if table.shape != shape:
                    raise ValueError(
                        f"a table had shape {list(shape)} when its lookup was made, and now has "
                        f"{list(table.shape)}: make the lookup again. Or else {_SHARDED.format('it')}"
                    )


def _run(function: Callable[..., None], like: Tensor, *arguments: Any) -> None:
    """Call a backend with autocast off: backends choose their own precision."""
    device = like.device
    if is_autocasting(device):
        with torch.autocast(device.type, enabled=False):
            function(*arguments)
    else:
        function(*arguments)


class _Function(torch.autograd.Function):
    """The eager path. A registered op would cost several times as much Python per call."""

    @staticmethod
    def forward(ctx: Any, call: tuple, *tensors: Tensor) -> Tensor:
        op, operands, structure, options, dtype, backend = call
        result, *kept = op.forward(operands, options, dtype, backend, any(ctx.needs_input_grad))
        ctx.call = op, structure, options, backend, len(tensors)
        ctx.save_for_backward(*tensors, result if op.rereads_result(options) else None, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op: Op
        structure: Structure
        op, structure, options, backend, count = ctx.call
        op.refuse_second_derivative()
        saved = ctx.saved_tensors
        operands = unflatten(saved, structure)
        op.refuse_freed(saved[:count], operands)
        gradients = op.backward(grad, saved[count:], operands, options, backend, ctx.needs_input_grad[1:])
        flat: list[Tensor | None] = [None]
        for operand, gradient in zip(operands, gradients, strict=True):
            if isinstance(gradient, RowGradients):
                tables = gradient.table_gradients()
                flat += (None, *tables) if gradient.x.values is None else (None, gradient.values, *tables)
            elif isinstance(operand, Lookup):
                flat += [None] * len(flatten([operand])[0])
            elif operand is not None:
                flat.append(gradient)
        return tuple(flat)
