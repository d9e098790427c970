"""The activations that follow a selection."""

import triton
import triton.language as tl


@triton.jit
def activate(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)  # tl.maximum would drop NaN
    elif ACTIVATION == "tanh":
        # Near zero 1 - exp(-2|x|) cancels, so the Taylor series takes over.
        decay = tl.exp(-2 * tl.abs(value))
        far = (1 - decay) / (1 + decay)
        square = value * value
        series = (((square * 62 - 153) * square + 378) * square - 945) * square * (1 / 2835)
        near = tl.abs(value) < (0.02 if value.dtype == tl.float64 else 0.25)
        value = tl.where(near, value + value * series, tl.where(value < 0, -far, far))
    return value


@triton.jit
def activation_backward(
    grad: tl.tensor, result: tl.tensor, at: tl.tensor, live: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """`grad` before the activation that produced `result[at]`."""
    if ACTIVATION is not None:
        activated = tl.load(result + at, live, 0.0).to(grad.dtype)
        grad = (
            tl.where(activated <= 0, 0.0, grad)
            if ACTIVATION == "relu"
            else grad * (1 - activated * activated)
        )
    return grad
