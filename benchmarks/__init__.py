"""Benchmarks: run `pytest benchmarks --results=FILE`, then `python -m benchmarks.report FILE`."""
