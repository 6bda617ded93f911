"""Discrete latent sites, in any model whose log density is a sum of arrays of terms."""
