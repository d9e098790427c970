"""Scoring every context against every candidate.

In FM, FwFM and FFM a logit is what each side scores alone, plus the dot product of a vector from each.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastfm.common.checks import describe
from fastfm.common.torch_internals import is_intercepted
from fastfm.lookups.arguments import lookup
from fastfm.lookups.lookup import Lookup
from fastfm.models.versions import versions_of
from fastfm.nn import FactorizationMachine, FieldEmbedding
from fastfm.ops.fm import fm

_PIECE = 1 << 22  # numbers in the embeddings of one piece
_FEWEST_ROWS = 4096


class Side(NamedTuple):
    alone: Tensor  # [B]: the logit of its own fields; the bias goes with field 0
    vectors: Tensor  # [B, K]

    def for_keeping(self) -> "Side":
        """A product with a few contexts is faster along the candidates."""
        return Side(self.alone, self.vectors.T.contiguous().T)


@dataclass(frozen=True, repr=False)
class Candidates:
    """Made by a model's `prepare_candidates`."""

    model: Any
    versions: list[tuple]  # of its weights, when `side` was worked out
    ids: Tensor
    side: Side | None


class ScoresCandidates:
    """Methods of every model. A model that factors has `_side` in the class of its `forward`."""

    _fewest_contexts = 1  # that repay working out the candidates' side for a single call

    def prepare_candidates(self: Any, candidates: Tensor) -> Candidates:
        """Do the candidates' share of `score_candidates` once, for many calls.

        Args:
            candidates: `[N, F - C]` ids of the last fields.

        Returns:
            An object to pass in place of those ids. Prepare it again whenever the weights change.

        Example:
            >>> model = fastfm.models.FM([100, 20, 5], dim=8)
            >>> items = model.prepare_candidates(torch.tensor([[3, 0], [19, 4], [5, 2]]))
            >>> model.score_candidates(torch.tensor([[99]]), items).shape
            torch.Size([1, 3])
        """
        _check_ids("candidates", candidates)
        side = _side_of_ids(self, "candidates", candidates, _fields_of(self.embedding, candidates))
        return Candidates(self, versions_of(self), candidates.clone(), side and side.for_keeping())

    def score_candidates(self: Any, context: Tensor, candidates: Tensor | Candidates) -> Tensor:
        """Score each of U contexts, such as users, with each of N candidates, such as items.

        Args:
            context: `[U, C]` ids of the first C fields.
            candidates: `[N, F - C]` ids of the others, or what `prepare_candidates` made of them.

        Returns:
            `[U, N]` logits with no gradient: at `[u, n]`, that of `context[u]` followed by `candidates[n]`.

        Example:
            >>> model = fastfm.models.FM([100, 20, 5], dim=8)
            >>> users, items = torch.tensor([[99], [12]]), torch.tensor([[3, 0], [19, 4], [5, 2]])
            >>> scores = model.score_candidates(users, items)
            >>> scores.shape
            torch.Size([2, 3])
            >>> torch.allclose(scores[1, 2], model(torch.tensor([[12, 5, 2]])), atol=1e-6)
            True
        """
        _check_ids("context", context)
        kept, ids = (candidates, candidates.ids) if isinstance(candidates, Candidates) else (None, candidates)
        if kept and (kept.model is not self or kept.versions != versions_of(self)):
            raise ValueError("these candidates were prepared with other weights: prepare them again")
        _check_ids("candidates", ids)
        if context.shape[1] + ids.shape[1] != self.embedding.num_columns:
            raise ValueError(
                f"context and candidates must have {self.embedding.num_columns} columns between them, "
                f"got {context.shape[1]} and {ids.shape[1]}"
            )

        def score_pairs(rows: Tensor, others: Tensor) -> Tensor:
            return self(torch.cat([context.index_select(0, rows), ids.index_select(0, others)], 1))

        fields, side = _fields_of(self.embedding, ids), None
        if kept.side if kept else len(context) >= self._fewest_contexts:
            side = _side_of_ids(self, "context", context, list(range(fields[0])))
        if side is None:
            return scores_in_pieces(self, score_pairs, len(context), len(ids))
        if not kept and len(context) == 1 and type(self).forward is FactorizationMachine.forward:
            x = _own_lookup(self.embedding, self.embedding.weight, fields, ids)
            if len(x.tables[0]) <= ids.numel():
                return _scores_of_one(side, x, self.linear.weight)
        theirs = kept.side if kept else _side_of_ids(self, "candidates", ids, fields)
        assert theirs is not None
        return scores_of(side, theirs)


@torch.no_grad()
def _scores_of_one(context: Side, x: Lookup, linear: Tensor) -> Tensor:
    """For one context, its product with each row is only another first-order weight."""
    with torch.autocast(x.device.type, enabled=False), _counting_from("candidates"):
        table = x.tables[0]
        weights = torch.addmv(linear[len(linear) - len(table) :, 0], table, context.vectors[0])
        return (fm(x, weights) + context.alone)[None]


@torch.no_grad()
def side_of(model: Any, split: Callable[[int], Iterable[tuple]], own: list[int]) -> Side | None:
    """The side of samples that fill the fields `own`, or None if the model does not factor.

    `split(size)` gives their ids, and any values and offsets, for so many samples at a time.
    """
    if not _factors(model):
        return None
    embedding = model.embedding
    others = [field for field in range(embedding.num_fields) if field not in own]
    leads = (len(own), own) < (len(others), others)  # true of exactly one side, the narrower
    sides = []
    with torch.autocast(model.bias.device.type, enabled=False):
        for arguments in split(_PIECE // (len(own) * embedding.dim) + 1):
            x, linear = (
                _own_lookup(embedding, table, own, *arguments)
                for table in (embedding.weight, model.linear.weight)
            )
            sides.append(model._side(x, linear, own, others, leads))
    alone, vectors = map(torch.cat, zip(*sides, strict=True))
    return Side(alone.add_(model.bias) if 0 in own else alone, vectors)


def _factors(model: Any) -> bool:
    """Whether its logits are those of a model with a `_side`, with nothing overridden or hooked."""
    origin = next(each for each in type(model).__mro__ if "forward" in vars(each))
    if "_side" not in vars(origin) or type(model.embedding) is not FieldEmbedding:
        return False
    tables = model.embedding.embedding, model.linear
    are_plain = all(type(table) is nn.Embedding and table.max_norm is None for table in tables)
    return are_plain and not any(map(is_intercepted, model.modules()))


def _own_lookup(
    embedding: FieldEmbedding,
    table: Tensor,
    own: list[int],
    ids: Tensor,
    values: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Lookup:
    """The embedding's lookup for the fields `own` alone. Fields with rows of their own must be adjacent."""

    def of_own(option: Any) -> Any:
        return [option[field] for field in own] if isinstance(option, tuple) else option

    return lookup(
        ids,
        table[sum((embedding.field_sizes or ())[: own[0]]) :],
        field_sizes=of_own(embedding.field_sizes),
        values=values,
        padding_idx=of_own(embedding.padding_idx),
        bag_sizes=of_own(embedding.bag_sizes),
        pool=of_own(embedding.pool),
        offsets=offsets,
        num_fields=None if offsets is None else len(own),
    )


def scores_of(context: Side, candidates: Side) -> Tensor:
    with torch.autocast(context.alone.device.type, enabled=False):
        return torch.addmm(candidates.alone, context.vectors, candidates.vectors.T).add_(
            context.alone[:, None]
        )


@torch.no_grad()
def scores_in_pieces(
    model: Any, score_pairs: Callable[[Tensor, Tensor], Tensor], contexts: int, candidates: int
) -> Tensor:
    """`[U, N]`, from the logits of a few pairs of a context's and a candidate's number at a time."""
    width = max(candidates, 1)
    scores = [score_pairs(pairs // width, pairs % width) for pairs in _pieces(model, contexts * candidates)]
    return torch.cat(scores).view(contexts, candidates)


def _pieces(model: Any, count: int) -> Iterator[Tensor]:
    size = max(_PIECE // (model.embedding.num_fields * model.embedding.dim), _FEWEST_ROWS)
    for start in range(0, max(count, 1), size):
        yield torch.arange(start, min(start + size, count), device=model.bias.device)


def _side_of_ids(model: nn.Module, name: str, ids: Tensor, fields: list[int]) -> Side | None:
    with _counting_from(name):
        return side_of(model, lambda size: zip(ids.split(size)), fields)


@contextmanager
def _counting_from(name: str) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise IndexError(f"in {name}, counting from its own first field: {error}") from None


def _check_ids(name: str, ids: Any) -> None:
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise TypeError(f"{name} must be an integer tensor, got {describe(ids)}")
    if ids.ndim != 2:
        raise ValueError(f"{name} must be [samples, fields], got shape {list(ids.shape)}")


def _fields_of(embedding: Any, candidates: Tensor) -> list[int]:
    columns = embedding.num_columns - candidates.shape[1]
    ends = list(accumulate(embedding.bag_sizes or [1] * embedding.num_fields))
    if columns not in ends[:-1]:
        raise ValueError(
            f"context and candidates must each hold whole fields, at least one, of {ends[-1]} columns; "
            f"the candidates' begin at column {columns}"
        )
    return list(range(ends.index(columns) + 1, len(ends)))
