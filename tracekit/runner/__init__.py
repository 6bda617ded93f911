"""NumPyro's samplers, run in compiled blocks that stream into a trace."""
