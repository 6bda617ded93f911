"""Writing to a sink in fixed memory: `TraceWriter`, added groups, `convert` and `verify`.

A draw passes through these, in order:

1. `TraceWriter.append` (writer.py) checks it.
2. `WriteQueue.put` (queue.py) waits for room, which is the backpressure.
3. `ShardBuffers.add` (buffers.py) copies it into a buffer, and queues the buffer once it is full.
4. `WriteQueue._write_buffers` takes that buffer, on the writer's own thread.
5. `WriteSession.write` (session.py) hands it to the sink.

`WriteSession` is the only way into a sink. Added groups already have a thread to themselves, so
they start at step 3, and `convert` has whole shards, so it starts at step 5.
"""
