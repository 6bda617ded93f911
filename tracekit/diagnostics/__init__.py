"""Convergence statistics of a stored trace, in batches that fit a budget. No JAX."""
