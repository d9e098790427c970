"""The PyTorch backend: runs on any device, and is tuned for CPUs."""
