"""Other libraries and their models, which both the tests and the benchmarks compare against."""
