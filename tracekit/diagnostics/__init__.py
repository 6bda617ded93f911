"""Convergence statistics of a stored trace, computed in batches that fit a budget, without JAX.

A *parameter* is one scalar of a variable, and its *series* is all of its draws in all chains.
`slabs` reads whole series, `batches` shares them among threads, and `series` computes ESS and
R-hat. `verdict` judges a finished run, using `comparison` and `sampler_stats`. `psis` is for LOO.
"""
