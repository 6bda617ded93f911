"""Convergence statistics of a stored trace, computed in batches that fit a budget, without JAX.

A *parameter* is one scalar of a variable, and its *series* is all of its draws in all chains.
`batches` reads whole series and shares them among threads, and `series` computes ESS and R-hat.

`evidence` scores every parameter, and keeps the worst of each variable. `verdict` is the one judge:
it has `chains`, `divergences`, `geometry` and `sampler_stats` turn those into findings.
"""
