"""What every layer uses: argument checks, options, pieces of a batch, and torch's private names."""
