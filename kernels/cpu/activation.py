"""The activations that follow a selection."""

import math
from typing import Any

from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.vectors import bitcast, bytes_in, convert, fma, magnitude, where

NONE, RELU, TANH = range(3)
ACTIVATIONS = {None: NONE, "relu": RELU, "tanh": TANH}
_INVERSE_FACTORIALS = tuple(1 / math.factorial(n) for n in range(14))


@inlined
def _tanh(value: Any) -> Any:
    """e / (e + 2), where e = exp(2 |value|) - 1 comes from a series that does not cancel near zero."""
    is_double = bytes_in(value) == 8
    size = magnitude(value)
    twice = where(size < 20.0, size, 20.0) * 2.0
    power = convert(fma(twice, 1 / math.log(2), 0.5), bitcast(value))  # twice = power * log(2) + rest
    rest = fma(convert(power, value), -math.log(2), twice)
    terms = 13 if is_double else 7
    series = rest * _INVERSE_FACTORIALS[terms]
    for n in range(terms - 1, 1, -1):
        series = fma(series, rest, rest * _INVERSE_FACTORIALS[n])
    scale = bitcast((power + 1023) << 52 if is_double else (power + 127) << 23)
    grown = fma(scale, fma(series, rest, rest), scale - 1.0)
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
