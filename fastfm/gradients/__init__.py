"""Sending the gradients of rows to their tables: dense, sparse, or in a fixed order."""
