"""The compiled backends: Triton in `gpu`, Numba in `cpu`, and what they share."""
