"""Calling a kernel in a few microseconds of Python: its arguments cross as one C struct."""

import ctypes
import functools
import inspect
import itertools
import operator
import struct
from array import array
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numba
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from fastfm.kernels.cpu.compiling import compile_once, inlined, outlined
from fastfm.kernels.cpu.threads import run_phases
from fastfm.kernels.cpu.vectors import (
    LANES,
    Code,
    Pointer,
    bytes_in,
    never_inline,
    pointer_to,
    primitive,
    splat,
)
from fastfm.lookups.ids import check_ids
from fastfm.lookups.lookup import Lookup

# Pointers. A call passes a tensor for each, or None for address 0. A real is float32, or float64 for float64.
Reals: TypeAlias = Annotated[Any, "reals"]  # the tensor is made contiguous and real, if it is not
Output: TypeAlias = Annotated[Any, "output"]  # likewise, and then copied back
Integers: TypeAlias = Annotated[Any, "integers"]  # int64
Positions: TypeAlias = Annotated[Any, "positions"]  # integers of the tensor's own dtype

_NUMBA_TYPES = {
    getattr(torch, name): getattr(types, name) for name in ("float32", "float64", "uint8", "int16", "int32")
}
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Thread(NamedTuple):
    """Every kernel's first argument."""

    part: int
    parts: int
    zero: Any  # a real
    zeros: Any  # a vector of them, with the `lanes` of the call
    blocks: Integers  # holds the address of the latest scratch block, each of which holds the one before


class Packed(NamedTuple):
    """A NamedTuple argument, as the bytes of its C struct."""

    struct: bytes
    held: Any  # whatever owns the memory that it points to
    lookup: Lookup | None = None  # whose ids the kernel checks


def pack(record: tuple, held: Any = None) -> Packed:
    """A flat tuple of floats, or else of ints and addresses."""
    return Packed(struct.pack(f"{len(record)}{'d' if type(record[0]) is float else 'q'}", *record), held)


@primitive(lambda size: types.int64)
def _calloc(code: Code, size: ir.Value) -> ir.Value:
    pointer = code.call_function("calloc", ir.IntType(8).as_pointer(), size.type(1), size)
    return code.ptrtoint(pointer, size.type)


@primitive(lambda address: types.none)
def _free(code: Code, address: ir.Value) -> None:
    code.call_function("free", ir.VoidType(), code.inttoptr(address, ir.IntType(8).as_pointer()))


@outlined
def _new_block(blocks: Integers, size: int) -> int:
    never_inline()
    block = _calloc(size + 72)
    if block == 0:
        raise MemoryError
    pointer_to(block, blocks)[0], blocks[0] = blocks[0], block
    return (block + 71) & -64


@inlined
def new_reals(thread: Thread, count: int) -> Reals:
    """Zeros that start on a cache line, and last until the kernel returns."""
    return pointer_to(_new_block(thread.blocks, count * bytes_in(thread.zero)), thread.zero)


@inlined
def new_integers(thread: Thread, count: int) -> Integers:
    return pointer_to(_new_block(thread.blocks, count * 8), thread.blocks)


@inlined
def own_share(thread: Thread, first: int, stop: int) -> tuple[int, int]:
    """This thread's part of a range."""
    count = stop - first
    return first + count * thread.part // thread.parts, first + count * (thread.part + 1) // thread.parts


@inlined
def round_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@primitive(lambda: Pointer(types.int64))
def _new_variable(code: Code) -> ir.Value:
    return numba.core.cgutils.alloca_once_value(code.builder, ir.IntType(64)(0))


def _enter(arguments: Any, part: int, parts: int) -> int:
    """Compiled for each kernel, with its own `_KERNEL`, `_ZERO` and `_LANES`. Returns whether it raised."""
    blocks, failed = _new_variable(), 0
    every = (Thread(part, parts, _ZERO, splat(_ZERO, _LANES), blocks),) + arguments[0]
    try:
        _KERNEL(*every)
    except Exception:
        failed = 1
    while blocks[0] != 0:
        block = blocks[0]
        blocks[0] = pointer_to(block, blocks)[0]
        _free(block)
    return failed


_KERNEL: Any = None
_ZERO: Any = None
_LANES = LANES


def _type_of(annotation: Any, real: types.Type) -> types.Type:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if inspect.isclass(annotation):
        return types.BaseTuple.from_types(
            [_type_of(each, real) for each in annotation.__annotations__.values()], annotation
        )
    return Pointer(types.int64 if annotation is Integers else real)


def _words_in(annotation: Any) -> int:
    is_record = inspect.isclass(annotation) and issubclass(annotation, tuple)
    return sum(map(_words_in, annotation.__annotations__.values())) if is_record else 1


class Kernel:
    """Decorates a function `(thread, ...)`; call it as `kernel(parts, real, **arguments)`.

    Annotate each parameter with `int`, `float`, one of the aliases above, or a NamedTuple of those, for which
    a call passes a `Packed`. Only `real`, `lanes` and the dtype of positions compile again: no shape does.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._annotations = kinds = [each.annotation for each in parameters]
        self._in_order = operator.itemgetter(*(each.name for each in parameters))
        self._reals = [at for at, kind in enumerate(kinds) if kind is Reals or kind is Output]
        self._integers = [at for at, kind in enumerate(kinds) if kind is Integers or kind is Positions]
        self._records = [at for at, kind in enumerate(kinds) if _words_in(kind) > 1]
        self._positions = [at for at, kind in enumerate(kinds) if kind is Positions]
        codes = (
            f"{8 * _words_in(kind)}s" if _words_in(kind) > 1 else "d" if kind is float else "q"
            for kind in kinds
        )
        starts = itertools.accumulate(map(_words_in, kinds), initial=0)
        self._places = dict(zip((each.name for each in parameters), starts, strict=False))
        self._pack = struct.Struct("".join(codes)).pack

    def __call__(self, parts: int, real: torch.dtype, lanes: int = LANES, /, **named: Any) -> None:
        given = self._in_order(named)
        (entry, address, _), arguments, converted = self._bind(real, lanes, given)
        if parts == 1:
            failed = entry(arguments, 0, 1)
        else:
            phase = array("q", (parts, 1, address, 0, 0))
            phase.frombytes(arguments)
            start = phase.buffer_info()[0]
            phase[3] = start + 40  # the arguments follow
            failed = run_phases(start, parts)
        if failed:
            _explain([given[at].lookup for at in self._records])
        for at, tensor in converted:
            if self._annotations[at] is Output:
                given[at].copy_(tensor)

    def prepare(self, real: torch.dtype, lanes: int = LANES, /, **named: Any) -> "Launch":
        """A call for a `Program` to make later. Its tensors must be contiguous, and floats real."""
        (_, address, _), arguments, converted = self._bind(real, lanes, self._in_order(named))
        assert not converted, "a copy would not follow its tensor"
        return Launch(address, torch.frombuffer(bytearray(arguments), dtype=torch.int64), self._places, named)

    def _bind(self, real: torch.dtype, lanes: int, given: tuple) -> tuple[tuple, bytes, list]:
        """The compiled code, its arguments, and the copies that were made of tensors."""
        values, converted = list(given), []
        for at in self._reals:
            tensor = given[at]
            if tensor is not None and not (tensor.dtype is real and tensor.is_contiguous()):
                tensor = tensor.to(real).contiguous()
                converted.append((at, tensor))
            values[at] = 0 if tensor is None else tensor.data_ptr()
        for at in self._integers:
            values[at] = 0 if given[at] is None else given[at].data_ptr()
        for at in self._records:
            values[at] = given[at].struct
        # Without positions, the code for the usual ones serves.
        kinds = [torch.uint8 if given[at] is None else given[at].dtype for at in self._positions]
        return self._compiled(real, lanes, *kinds), self._pack(*values), converted

    @functools.cache  # noqa: B019 (kernels last as long as their modules)
    def _compiled(self, dtype: torch.dtype, lanes: int, *positions: torch.dtype) -> tuple[Any, int, Any]:
        real = _NUMBA_TYPES[dtype]
        members = [_type_of(kind, real) for kind in self._annotations]
        for at, kind in zip(self._positions, positions, strict=True):
            members[at] = Pointer(_NUMBA_TYPES[kind])
        signature = types.int64(types.CPointer(types.Tuple(members)), types.int64, types.int64)
        compiled = compile_once(
            functools.partial(numba.cfunc, signature),
            _enter,
            f"{self.function.__module__}.{self.function.__name__} {dtype} {lanes} {positions}",
            _KERNEL=inlined(self.function),
            _LANES=lanes,
            _ZERO=numba.np.numpy_support.as_dtype(real).type(0),
        )
        return _ENTRY(compiled.address), compiled.address, compiled


class Launch(NamedTuple):
    code: int
    arguments: Tensor  # int64
    places: dict[str, int]
    named: dict[str, Any]  # keeps the memory that they point to

    def argument(self, name: str) -> Tensor:
        """Its one word, to be changed between runs."""
        return self.arguments[self.places[name] :][:1]


class Program:
    """Phases of (threads, launches) in one compiled call. Threads wait for each other between phases."""

    def __init__(self, *phases: tuple[int, list[Launch]]) -> None:
        self._phases, self._parts, self._words = phases, max(parts for parts, _ in phases), array("q")
        for parts, launches in phases:
            self._words.extend((parts, len(launches)))
            self._words.extend(word for each in launches for word in (each.code, each.arguments.data_ptr()))
        self._words.append(0)

    def __call__(self) -> None:
        if run_phases(self._words.buffer_info()[0], self._parts):
            named = (each.named.values() for _, launches in self._phases for each in launches)
            _explain([getattr(value, "lookup", None) for values in named for value in values])


def _explain(lookups: list[Lookup | None]) -> None:
    """A kernel stops at a bad id, before it reads that row, or when it gets no scratch memory."""
    for x in lookups:
        if x is not None:
            check_ids(x)
    raise MemoryError("fastfm's CPU kernels found no memory for one sample's work")
