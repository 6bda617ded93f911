"""Storing what other libraries' own samplers draw."""
