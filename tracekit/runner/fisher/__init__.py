"""NUTS whose metric is learnt from draws and gradients (Seyboldt et al., arXiv 2603.18845)."""
