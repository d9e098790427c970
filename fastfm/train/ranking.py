"""Scoring every context against every candidate, from two frames that hold the columns between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fastfm.models.candidates import Side, scores_in_pieces, scores_of, side_of
from fastfm.train.examples import logits_of
from fastfm.train.fitted import Fitted
from fastfm.train.frames import as_frame
from fastfm.train.inputs import Inputs, upload


@dataclass(frozen=True, repr=False)
class Candidates:
    """Made by an estimator's `prepare_candidates`."""

    fitted: Fitted
    names: list[str]  # of their columns, in the order of the fields
    inputs: Inputs
    side: Side | None


def prepare(fitted: Fitted, candidates: Any) -> Candidates:
    fitted.require_columns("score_candidates")
    names, inputs = _encode(fitted, candidates, "candidates")
    if len(names) == len(fitted.columns):
        raise ValueError("candidates has all the model's columns, which leaves none for the context")
    side = _side(fitted, names, inputs)
    return Candidates(fitted, names, inputs, side and side.for_keeping())


def score(fitted: Fitted, context: Any, candidates: Any) -> np.ndarray:
    kept = candidates if isinstance(candidates, Candidates) else prepare(fitted, candidates)
    if kept.fitted is not fitted:
        raise ValueError("these candidates were prepared by another fit: call prepare_candidates again")
    names, inputs = _encode(fitted, context, "context")
    if both := [name for name in names if name in kept.names]:
        raise ValueError(f"context and candidates both have the columns {both}: drop them from one")
    if absent := [name for name in fitted.features if name not in names + kept.names]:
        raise ValueError(f"neither context nor candidates has the columns {absent}")
    order = list(map((names + kept.names).index, fitted.columns))

    def score_pairs(rows: Tensor, others: Tensor) -> Tensor:
        return logits_of(fitted.model, inputs.take(rows).beside(kept.inputs.take(others), order))

    side = _side(fitted, names, inputs)
    if side is None or kept.side is None:
        return fitted.raw(scores_in_pieces(fitted.model, score_pairs, len(inputs), len(kept.inputs)))
    return fitted.raw(scores_of(side, kept.side))


def _encode(fitted: Fitted, X: Any, name: str) -> tuple[list[str], Inputs]:
    frame = as_frame(fitted.as_rows(X), name)
    names = [column for column in fitted.columns if column in frame.columns]
    if not names or isinstance(X, np.ndarray):
        raise ValueError(f"{name} must name some of the model's columns, {fitted.features}")
    return names, upload(fitted.encode_read(frame, name, names), fitted.device)


def _side(fitted: Fitted, names: list[str], inputs: Inputs) -> Side | None:
    own = list(map(list(fitted.columns).index, names))
    return side_of(fitted.model, lambda size: (piece.arguments for piece in inputs.split(size)), own)
