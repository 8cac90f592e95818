"""`SparseRows` and its index, `lookup`, the guard, and collectives."""
