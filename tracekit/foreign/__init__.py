"""Traces that ArviZ, nutpie or PyMC wrote, presented as though they were ours."""
