"""The operations again, compiled by Numba for the CPU at hand.

`calls` is their face to JAX, and `choice` says where they run. Only these and
`interface` are imported with the package, and Numba is not until a kernel is needed.
"""
