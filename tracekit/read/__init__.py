"""Reading a stored trace lazily."""
