"""Writing to a sink in fixed memory: `TraceWriter`, added groups, `convert` and `verify`."""
