"""Argument checks and autograd wiring, one file per op."""
