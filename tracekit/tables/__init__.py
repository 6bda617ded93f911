"""Users' data files: reading their columns, coding their labels, and matching them to a model."""
