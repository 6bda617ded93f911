"""A model and its kernel: its sites, its data, where chains start, and what a draw holds."""
