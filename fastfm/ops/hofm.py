"""The higher-order factorization machine."""

import torch
from torch import Tensor

from fastfm.common.checks import as_int
from fastfm.common.options import HOFMOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import check_embeddings
from fastfm.lookups.lookup import Embeddings
from fastfm.ops.fm import fm, set_products


def _allocate(x: Embeddings, options: HOFMOptions, dtype: torch.dtype, saving: bool) -> list[Tensor]:
    return [torch.empty(x.shape[0], dtype=dtype, device=x.device)]


_OP = Op(
    Definition(
        "hofm",
        ("x",),
        HOFMOptions,
        lambda x, options: set_products(x, options.degree).sum(1),
        _allocate,
        temporary=lambda x, _: x.shape[1:].numel(),
    )
)


def hofm(x: Embeddings, degree: int) -> Tensor:
    """The higher-order factorization machine: `fm` over sets of `degree` fields in place of pairs.

    It takes time in proportion to F * `degree`.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        degree: the fields in a set. 2 gives `fm`, 3 the triples alone, and more than F gives zero.

    Returns:
        `[B]`: the elementwise product of a set's embeddings, summed over D and over all the sets.

    Example:
        >>> x = torch.tensor([[[1., 2.], [3., 4.], [5., 6.]]])
        >>> fastfm.hofm(x, 3)  # 1*3*5 + 2*4*6
        tensor([63.])
    """
    _, fields, _ = check_embeddings(x)
    degree = as_int("degree", degree, 1)
    return fm(x) if degree == 2 else _OP((x,), HOFMOptions(min(degree, fields + 1)), x.dtype)
