"""Pointers and SIMD vectors for Numba, which has neither. LLVM lowers them for AVX-512, AVX2 and NEON alike.

Vectors take Python's operators, with a scalar on either side. Integer lanes are signed. No fast-math flag is
set anywhere, so NaN and the order of sums mean what the source says.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

CPU_FEATURES: str = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = binding.get_host_cpu_features().flatten()
_HAS_MASKS = "+avx512f" in CPU_FEATURES
LANES = 16 if _HAS_MASKS else 8
_INT32 = ir.IntType(32)


class Pointer(types.CPointer):
    """Takes `pointer[index]` and `pointer + count`."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


register_model(Pointer)(models.PointerModel)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes)
        )


class Code:
    """Writes the instructions of one call: llvmlite's builder, with the call's Numba types."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.result = signature.args, signature.return_type

    def __getattr__(self, instruction: str) -> Any:
        return getattr(self.builder, instruction)

    def llvm(self, numba_type: types.Type) -> ir.Type:
        return self.context.get_value_type(numba_type)

    def call_function(self, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(returns, [each.type for each in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def math(self, name: str, *vectors: ir.Value) -> ir.Value:
        return self.call_function(f"llvm.{name}.{_suffix(vectors[0].type)}", vectors[0].type, *vectors)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: Any) -> ir.Value:
        lanes = list(lanes)
        return self.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))

    def as_vector(self, value: ir.Value, source: types.Type, target: Vector) -> ir.Value:
        """A scalar in every lane, or a vector's lanes converted as C would."""
        wanted = self.llvm(target)
        if not isinstance(source, Vector):
            scalar = self.context.cast(self.builder, value, source, target.dtype)
            first = self.insert_element(ir.Constant(wanted, ir.Undefined), scalar, _INT32(0))
            return self.shuffle(first, first, [0] * target.lanes)
        if value.type == wanted:
            return value
        kinds = isinstance(source.dtype, types.Float), isinstance(target.dtype, types.Float)
        grows = target.dtype.bitwidth > source.dtype.bitwidth
        if kinds == (False, False):
            instruction = "trunc" if not grows else "sext" if source.dtype.signed else "zext"
        else:
            instruction = (
                "sitofp" if not kinds[0] else "fptosi" if not kinds[1] else "fpext" if grows else "fptrunc"
            )
        return getattr(self, instruction)(value, wanted)

    def access(self, pointer: ir.Value, vector: ir.Type, count: Any, value: Any = None) -> Any:
        """Load, or store `value`. Lanes from `count` on touch no memory, and load as zero."""
        pointer = self.bitcast(pointer, vector.as_pointer())

        def whole() -> ir.Value:
            return self.load(pointer, align=1) if value is None else self.store(value, pointer, align=1)

        def masked() -> ir.Value:
            limit = self.trunc(self.select(is_whole, count.type(vector.count), count), _INT32)
            lanes = self.as_vector(limit, types.int32, Vector(types.int32, vector.count))
            mask = self.icmp_signed("<", ir.Constant(lanes.type, list(range(vector.count))), lanes)
            name = f"{_suffix(vector)}.p0"
            if value is not None:
                return self.call_function(
                    f"llvm.masked.store.{name}", ir.VoidType(), value, pointer, _INT32(1), mask
                )
            return self.call_function(
                f"llvm.masked.load.{name}", vector, pointer, _INT32(1), mask, vector(None)
            )

        if count is None:
            return whole()
        is_whole = self.icmp_signed(">=", count, count.type(vector.count))
        if _HAS_MASKS:
            return masked()
        loaded = cgutils.alloca_once(self.builder, vector)
        with self.if_else(is_whole, likely=True) as branches:  # masks are slow here, so only tails take them
            for branch, way in zip(branches, (whole, masked), strict=True):
                with branch:
                    result = way()
                    if value is None:
                        self.store(result, loaded)
        return self.load(loaded)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define a function for kernels, by its `result(*types)` and a body `(code, *values)` that writes it."""

    def define(body: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: tuple) -> ir.Value:
            value = body(Code(context, builder, signature), *values)
            return context.get_dummy_value() if signature.return_type == types.none else value

        def typer(*arguments: types.Type) -> Any:
            found = result(*arguments)
            return None if found is None else found(*arguments)

        infer_global(body, types.Function(_template(body, typer)))
        lower_builtin(body, types.VarArg(types.Any))(lower)
        return body

    return define


def _template(function: Callable[..., Any], typer: Callable[..., Any]) -> type:
    generic = {"key": function, "generic": lambda self, arguments, keywords: typer(*arguments)}
    return type("Template", (AbstractTemplate,), generic)


def _first_vector(*arguments: types.Type) -> Any:
    return next((each for each in arguments if isinstance(each, Vector)), None)


def _define_operator(function: Any, floating: str | None, integer: str | None, comparison: str = "") -> None:
    def typer(a: types.Type, b: types.Type) -> Any:
        vector = _first_vector(a, b)
        return vector and (Vector(types.boolean, vector.lanes) if comparison else vector)(a, b)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: tuple) -> ir.Value:
        code, vector = Code(context, builder, signature), _first_vector(*signature.args)
        a, b = (code.as_vector(*each, vector) for each in zip(values, signature.args, strict=True))
        instruction: Any = floating if isinstance(vector.dtype, types.Float) else integer
        return getattr(builder, instruction)(*([comparison] if comparison else []), a, b)

    in_place = getattr(operator, f"i{function.__name__.strip('_')}", None)
    for each in filter(None, (function, in_place)):
        infer_global(each)(_template(each, typer))
        for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(each, *pair)(lower)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.or_, None, "or_")
_define_operator(operator.xor, None, "xor")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "ashr")
_define_operator(operator.lt, "fcmp_ordered", "icmp_signed", "<")
_define_operator(operator.le, "fcmp_ordered", "icmp_signed", "<=")
_define_operator(operator.gt, "fcmp_ordered", "icmp_signed", ">")
_define_operator(operator.ge, "fcmp_ordered", "icmp_signed", ">=")
_define_operator(operator.eq, "fcmp_ordered", "icmp_signed", "==")
_define_operator(operator.ne, "fcmp_unordered", "icmp_signed", "!=")

for _add in (operator.add, operator.iadd):
    infer_global(_add)(_template(_add, lambda a, b: a(a, types.int64) if isinstance(a, Pointer) else None))
    lower_builtin(_add, Pointer, types.int64)(
        lambda _, builder, __, values: builder.gep(values[0], values[1:])
    )


@primitive(lambda address, like: Pointer(_element(like)))
def pointer_to(code: Code, address: ir.Value, like: ir.Value) -> ir.Value:
    """A pointer to numbers of the kind that `like` is, or holds."""
    return code.inttoptr(address, code.llvm(code.result))


@primitive(lambda pointer: types.int64)
def address_of(code: Code, pointer: ir.Value) -> ir.Value:
    return code.ptrtoint(pointer, ir.IntType(64))


@primitive(lambda like: types.int64)
def bytes_in(code: Code, like: ir.Value) -> ir.Value:
    """Of one number; known at compile time."""
    return ir.IntType(64)(_element(code.types[0]).bitwidth // 8)


@primitive(lambda vector: types.int64)
def lanes_in(code: Code, vector: ir.Value) -> ir.Value:
    return ir.IntType(64)(vector.type.count)


def _element(like: types.Type) -> types.Type:
    return like.dtype if isinstance(like, (Pointer, Vector, types.NumberClass)) else types.unliteral(like)


@primitive(lambda: types.none)
def never_inline(code: Code) -> None:
    """Keeps the function that calls this out of its callers, whose loops then keep their registers."""
    code.function.attributes.add("noinline")


@primitive(lambda address: types.none)
def prefetch(code: Code, address: ir.Value) -> None:
    """Takes any address, valid or not."""
    pointer = code.inttoptr(address, cgutils.voidptr_t)
    code.call_function("llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(3), _INT32(1))


def _with_lanes(kind: types.Type, like: Any = None) -> Any:
    """As many lanes as `like` has, or says if it is a constant."""
    if isinstance(like, types.Integer):
        return Vector(_element(kind), like.literal_value) if isinstance(like, types.Literal) else None
    return Vector(_element(kind), LANES if like is None else like.lanes)


@primitive(lambda pointer, count=None, like=None: _with_lanes(pointer, like))
def load(code: Code, pointer: ir.Value, count: Any = None, like: Any = None) -> ir.Value:
    """The first `count` lanes, and zeros after them. `like` is a shorter vector."""
    return code.access(pointer, code.llvm(code.result), count)


@primitive(lambda *_: types.none)
def store(code: Code, pointer: ir.Value, vector: ir.Value, count: Any = None) -> None:
    """The first `count` lanes, converted to the pointer's kind."""
    stored = Vector(code.types[0].dtype, code.types[1].lanes)
    code.access(pointer, code.llvm(stored), count, code.as_vector(vector, code.types[1], stored))


@primitive(_with_lanes)
def splat(code: Code, scalar: ir.Value, like: Any = None) -> ir.Value:
    return code.as_vector(scalar, code.types[0], code.result)


@primitive(_with_lanes)
def lane_numbers(code: Code, kind: ir.Value) -> ir.Value:
    return ir.Constant(code.llvm(code.result), list(range(code.result.lanes)))


@primitive(lambda vector, like: Vector(_element(like), vector.lanes))
def convert(code: Code, vector: ir.Value, like: ir.Value) -> ir.Value:
    return code.as_vector(vector, code.types[0], code.result)


def _same_bits(vector: Vector) -> Vector:
    kind = "int" if isinstance(vector.dtype, types.Float) else "float"
    return Vector(getattr(types, f"{kind}{vector.dtype.bitwidth}"), vector.lanes)


@primitive(_same_bits)
def bitcast(code: Code, vector: ir.Value) -> ir.Value:
    """Floats as integers of the same bits, or the reverse."""
    return code.bitcast(vector, code.llvm(code.result))


@primitive(lambda mask, a, b: _first_vector(a, b) or a)
def where(code: Code, mask: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if not isinstance(code.result, Vector):
        return code.select(mask, a, b)
    return code.select(
        mask, *(code.as_vector(*each, code.result) for each in zip((a, b), code.types[1:], strict=True))
    )


@primitive(_first_vector)
def fma(code: Code, *values: ir.Value) -> ir.Value:
    """`a * b + c`."""
    return code.math(
        "fmuladd", *(code.as_vector(*each, code.result) for each in zip(values, code.types, strict=True))
    )


@primitive(_first_vector)
def magnitude(code: Code, vector: ir.Value) -> ir.Value:
    return code.math("fabs", vector)


@primitive(_first_vector)
def sqrt(code: Code, vector: ir.Value) -> ir.Value:
    return code.math("sqrt", vector)


@primitive(lambda vector: vector.dtype)
def sum_lanes(code: Code, vector: ir.Value) -> ir.Value:
    while (half := vector.type.count // 2) > 0:
        vector = code.fadd(*(code.shuffle(vector, vector, range(at, at + half)) for at in (0, half)))
    return code.extract_element(vector, _INT32(0))


@primitive(lambda mask: types.boolean)
def any_lane(code: Code, mask: ir.Value) -> ir.Value:
    bits = code.bitcast(mask, ir.IntType(getattr(mask.type, "count", 1)))
    return code.icmp_unsigned("!=", bits, bits.type(0))


@primitive(lambda word: types.int64)
def count_bits(code: Code, word: ir.Value) -> ir.Value:
    return code.ctpop(word)
