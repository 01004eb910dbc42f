"""Helpers for torch tensors that need no optimizer: the adapter, subclasses, means and norms."""
