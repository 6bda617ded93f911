"""`sample`: planning a run, the block loop, checkpoints and stopping. It imports no JAX."""
