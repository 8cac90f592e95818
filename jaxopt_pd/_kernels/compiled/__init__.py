"""The operations again, compiled by Numba for the CPU at hand.

`calls` is their face to JAX, and `choice` says where they run. Only these two are
imported with the package, and neither imports Numba until a kernel is needed.
"""
