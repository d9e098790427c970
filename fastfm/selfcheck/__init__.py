"""What `python -m fastfm` runs. The benchmarks share its generated data and its plain PyTorch peers."""
