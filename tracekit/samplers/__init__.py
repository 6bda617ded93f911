"""The `Sampler` interface, and the JAX samplers that implement it."""
