"""Warmup that learns the metric from draws and gradients (Seyboldt et al., arXiv 2603.18845)."""
