"""tracekit's own NUTS: its tree, its warmup, and the centring that warmup learns."""
