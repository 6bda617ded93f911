"""What XLA compiles for a model, and how."""
