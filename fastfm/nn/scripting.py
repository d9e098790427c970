"""What `torch.jit.script` is told."""

from typing import NoReturn

from torch import nn


class Unscriptable(nn.Module):
    """A module that calls a fused op."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile fastfm's {type(self).__name__}; "
            "use torch.export.export, or torch.onnx.export with dynamo=True"
        )
