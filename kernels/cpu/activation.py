"""Activations, and the exponential behind them."""

import math
from typing import Any

from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.vectors import bitcast, bytes_in, convert, fma, magnitude, where

NONE, RELU, TANH = range(3)
ACTIVATIONS = {None: NONE, "relu": RELU, "tanh": TANH}
_INVERSE_FACTORIALS = tuple(1 / math.factorial(n) for n in range(14))


@inlined
def _exp_parts(value: Any, rounding: float) -> tuple[Any, Any]:
    """exp(value) as `scale * (1 + series)`. `rounding` is a half with the values' sign."""
    is_double = bytes_in(value) == 8
    power = convert(fma(value, 1 / math.log(2), rounding), bitcast(value))  # value = power * log(2) + rest
    rest = fma(convert(power, value), -math.log(2), value)
    terms = 13 if is_double else 7
    series = rest * _INVERSE_FACTORIALS[terms]
    for n in range(terms - 1, 1, -1):
        series = fma(series, rest, rest * _INVERSE_FACTORIALS[n])
    return bitcast((power + 1023) << 52 if is_double else (power + 127) << 23), fma(series, rest, rest)


@inlined
def exp(value: Any) -> Any:
    """Of values up to zero, as in a softmax. Those far below give zero, and no slow subnormal."""
    lowest = -600.0 if bytes_in(value) == 8 else -60.0
    scale, series = _exp_parts(where(value > lowest, value, lowest), -0.5)
    return where(value > lowest, fma(scale, series, scale), where(value != value, value, 0.0))


@inlined
def _tanh(value: Any) -> Any:
    """e / (e + 2), where e = exp(2 |value|) - 1 comes from a series that does not cancel near zero."""
    size = magnitude(value)
    scale, series = _exp_parts(where(size < 20.0, size, 20.0) * 2.0, 0.5)
    grown = fma(scale, series, scale - 1.0)
    result = grown / (grown + 2.0)
    return where(value != value, value, where(value < 0.0, 0.0 - result, result))


@inlined
def activate(value: Any, activation: int) -> Any:
    if activation == TANH:
        return _tanh(value)
    return where(value < 0.0, 0.0, value) if activation == RELU else value  # a maximum would drop NaN


@inlined
def before_activation(grad: Any, result: Any, activation: int) -> Any:
    """`grad` before the relu or tanh that produced `result`."""
    return where(result <= 0.0, 0.0, grad) if activation == RELU else grad * (1.0 - result * result)
