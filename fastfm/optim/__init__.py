"""Optimizers for a whole model, whose step on a sparse gradient costs only the rows that it touches."""

from fastfm.optim.clip import clip_grad_norm_
from fastfm.optim.optimizers import FTRL, SGD, Adagrad, Adam

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "clip_grad_norm_"]
