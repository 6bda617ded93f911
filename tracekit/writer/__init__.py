"""Getting draws into a sink in fixed memory: gather, queue, write, commit."""
