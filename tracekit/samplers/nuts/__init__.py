"""tracekit's own NUTS: its tree, its steps, its warmup, and the centring that warmup learns."""
