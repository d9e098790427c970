"""The field-aware factorization machine."""

import torch
from torch import Tensor

from fastfm.common.checks import check_choice, check_pair_fields
from fastfm.common.options import FFMOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import Tables, check_embeddings, first_order
from fastfm.lookups.lookup import Embeddings, Lookup
from fastfm.ops.fm import plus_first_order


def _plain(x: Tensor, linear: Tensor | None, options: FFMOptions) -> Tensor:
    batch, fields = x.shape[:2]
    cells = x.reshape(batch, fields * fields, x.shape[2:].numel() // max(fields, 1))
    i, j = torch.triu_indices(fields, fields, 1, device=x.device)
    products = cells.index_select(1, i * fields + j) * cells.index_select(1, j * fields + i)
    if options.reduce == "all":
        return plus_first_order(products.sum((1, 2)), linear)
    return products.sum(2) if options.reduce == "pair" else products


def _allocate(
    x: Embeddings, linear: Lookup | None, options: FFMOptions, dtype: torch.dtype, saving: bool
) -> list[Tensor]:
    batch, fields, *row = x.shape
    pairs = fields * (fields - 1) // 2
    dim = row[1] if len(row) == 2 else row[0] // max(fields, 1)
    shape = {"all": (batch,), "pair": (batch, pairs), "none": (batch, pairs, dim)}[options.reduce]
    return [torch.empty(*shape, dtype=dtype, device=x.device)]


_OP = Op(
    Definition(
        "ffm", ("x", "linear"), FFMOptions, _plain, _allocate, temporary=lambda x, *_: x.shape[1:].numel()
    )
)


def ffm(x: Embeddings, linear: Tables | Lookup | None = None, *, reduce: str = "all") -> Tensor:
    """The field-aware factorization machine, in which an id has a separate vector for each other field.

    `x[b, i, j]` is the vector that field i uses when it is paired with field j. So the pair i < j gives
    `x[b, i, j] * x[b, j, i]`, and `x[b, i, i]` is not used.

    Args:
        x: `[B, F, F, D]`. Or a lookup in a `[V, F, D]` or `[V, F * D]` table, or in F tables of shape
            `[V, D]` with `by_partner=True`.
        linear: first-order weights, as in `fm`. It needs `reduce="all"`.
        reduce: "all" sums over the pairs and D, "pair" over D alone, and "none" over neither.

    Returns:
        `[B]`, `[B, P]` or `[B, P, D]` respectively. The P pairs are in the order of `torch.triu_indices`.

    Example:
        >>> user = [[0., 0.], [1., 2.]]  # field 0 uses [1, 2] with field 1
        >>> item = [[3., 4.], [0., 0.]]  # field 1 uses [3, 4] with field 0
        >>> x = torch.tensor([[user, item]])
        >>> fastfm.ffm(x)
        tensor([11.])
        >>> fastfm.ffm(x, reduce="none")
        tensor([[[3., 8.]]])
    """
    _, fields, *row = check_embeddings(x, (3, 4) if isinstance(x, Lookup) else (4,), "[B, F, F, D]")
    if row[0] != fields if len(row) == 2 else row[0] % max(fields, 1):
        raise ValueError(f"x must hold [F, D] or [F * D] for each of its F = {fields} fields, got {row}")
    check_pair_fields(fields)
    check_choice("reduce", reduce, ("all", "pair", "none"))
    if linear is not None and reduce != "all":
        raise ValueError(f'linear needs reduce="all", got {reduce!r}')
    return _OP((x, first_order(x, linear)), FFMOptions(reduce), x.dtype)
