"""The Numba kernels, a file for each op."""

import numba

if numba.version_info.short < (0, 61):
    raise ImportError(f"fastfm needs Numba 0.61 or later, and this is {numba.__version__}")
