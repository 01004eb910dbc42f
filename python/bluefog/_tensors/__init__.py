"""Adapters, through which all other code handles the tensors of any library."""
