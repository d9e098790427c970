"""What a lookup is: its checks, its layout, and reading its rows in PyTorch."""
