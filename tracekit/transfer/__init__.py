"""Passing over all that a trace has committed, to copy it or to check it."""
