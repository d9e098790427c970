"""SciPy sparse matrices to rows of the embedding table, in time that follows the non-zeros."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
import torch

from fastfm.train.encoder import UNSEEN, Column, new_rows
from fastfm.train.frames import check_width
from fastfm.train.inputs import Inputs

Matrix: TypeAlias = scipy.sparse.csr_array


def as_matrix(X: Any, name: str = "X", width: int | None = None) -> Matrix:
    """A checked float64 copy, in which each stored entry is a distinct non-zero."""
    if not scipy.sparse.issparse(X):
        X = np.asarray(X)
    if X.dtype.kind not in "iufb":
        raise TypeError(f"{name} must be a matrix of real numbers, for a model of sparse rows; got {X.dtype}")
    if X.ndim != 2 or X.shape[1] > 2**32:
        raise ValueError(f"{name} must have two axes and at most 2^32 columns, got shape {list(X.shape)}")
    if width is not None:
        check_width(name, X.shape[1], width, "for svmlight files, pass n_features")
    matrix = Matrix(X, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    bad = np.flatnonzero(~(np.abs(matrix.data) <= np.finfo(np.float32).max))
    if len(bad):
        row, column = matrix.indptr.searchsorted(bad[0], "right") - 1, matrix.indices[bad[0]]
        raise ValueError(
            f"a sparse {name} must be finite in float32, with no NaN or inf; "
            f"got {matrix.data[bad[0]]} in row {row}, column {column}"
        )
    return matrix


@dataclass(frozen=True)
class MatrixEncoder:
    """`Encoder`'s twin. A row is one bag, whose ids stand for its non-zero columns."""

    width: int
    buckets: int
    taken: int = 0
    seen: Column = field(default_factory=lambda: Column("text", np.empty(0, np.float32)))  # by column number
    # Each seen column is divided by its own, as raw amounts would swamp the products of the others.
    scales: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def learn(self, matrix: Matrix, training: np.ndarray | slice) -> tuple["MatrixEncoder", Inputs]:
        """An encoder that also knows the columns in the `training` rows, and its `encode(matrix)`."""
        part = matrix[training]
        numbers, entries = np.unique(part.indices.astype(np.uint32), return_inverse=True)
        largest = np.ones(len(numbers), np.float32)
        np.maximum.at(largest, entries, np.abs(part.data).astype(np.float32))
        new = self.seen.find(numbers) == UNSEEN
        rows, taken = new_rows(numbers[new], self.taken, self.buckets)
        scales = np.insert(self.scales, self.seen.keys.searchsorted(numbers[new]), largest[new])
        encoder = MatrixEncoder(
            self.width, self.buckets, taken, self.seen.with_keys(numbers[new], rows), scales
        )
        return encoder, encoder.encode(matrix)

    def encode(self, matrix: Matrix) -> Inputs:
        numbers, entries = np.unique(matrix.indices.astype(np.uint32), return_inverse=True)
        rows, scales = self.seen.find(numbers), np.ones(len(numbers))
        known = rows != UNSEEN
        scales[known] = self.scales[self.seen.keys.searchsorted(numbers[known])]
        values, offsets = (matrix.data / scales[entries]).astype(np.float32), matrix.indptr.astype(np.int64)
        return Inputs(torch.from_numpy(rows[entries]), torch.from_numpy(values), torch.from_numpy(offsets), 1)
