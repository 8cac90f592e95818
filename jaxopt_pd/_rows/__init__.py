"""`SparseRows`, `lookup`, the guard, and collectives."""
