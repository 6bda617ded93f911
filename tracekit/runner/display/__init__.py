"""How far a run has come, and showing it."""
