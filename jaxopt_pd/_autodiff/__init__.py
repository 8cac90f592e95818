"""Sparse gradients of unchanged models: all reading of jaxprs, and perturbations."""
