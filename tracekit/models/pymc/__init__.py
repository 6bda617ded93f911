"""The front end for PyMC models. Importing this package imports neither PyMC nor JAX."""
