"""Storing what PyMC's own samplers draw. PyMC is imported only when it is used."""
