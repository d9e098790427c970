"""Other libraries, their models and some data, which both the tests and the benchmarks use."""
