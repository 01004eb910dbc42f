"""torch tensors: their adapter, their contents, and sums over them. No optimizer is known here."""
