"""From a checked call to a backend: the choice of one, autograd, and torch.library."""
