"""The front end for NumPyro models and kernels."""
