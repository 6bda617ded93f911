"""Running work on the workers of a Dask cluster. Dask is imported only when it is used."""
