"""The analyses of a stored trace: summary, LOO, log likelihood, predictions and the report.

Each one splits its work into tasks for an `Executor`, so that the same code runs in this process
and on a cluster. SciPy, pandas and matplotlib are imported inside the functions that need them,
to keep `import tracekit` fast.
"""
