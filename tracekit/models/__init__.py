"""The `Model` interface, its front ends, and evaluating a model at stored draws."""
