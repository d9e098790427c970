"""k-max pooling."""

from fastfm.fallback.selection import select


def evaluate(x, options):
    return x.gather(1, select(x, *options, 1))


def forward(outputs, x, options):
    positions = select(x, *options, 1)
    for output, result in zip(outputs, (x.gather(1, positions), positions), strict=False):
        output.copy_(result)


def backward(grad, outputs, gradients, x, options):
    gradients[0].zero_().scatter_(1, outputs[1].long(), grad)
