"""Call a module's `run` again and again, with a SIGKILL each time, until it finishes.

Prints what was committed after each kill. Each life is a fork, which saves importing JAX.
"""

import dataclasses
import importlib
import itertools
import json
import os
import random
import signal
import sys
import time

import tracekit
import tracekit.run.run
import tracekit.samplers.jax_sampler
from interruptions import after_each_iteration
from support import wait_until

module, target, sink, options = *sys.argv[1:4], json.loads(sys.argv[4])
run = importlib.import_module(module).run
info = tracekit.sinks()[sink].info


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def live(life, report):
    """In creation twice; then at a random moment of a commit; last, inside and after finalize."""
    commits, iterations = [], itertools.count(1)

    class Mortal:
        def __init__(self, *arguments):
            self.sink = info.open(*arguments)

        def __getattr__(self, name):
            return getattr(self.sink, name)

        def declare(self, layout):
            self.sink.declare(layout)
            if life == 0:
                die()

        def commit(self, manifest):
            if life == 1:
                die()
            self.sink.commit(manifest)
            commits.append(time.monotonic())
            report(manifest.progress)

        def finalize(self, manifest):
            if not os.path.exists(marker := f"{os.environ['MARKERS']}/finalizing"):
                open(marker, "w").close()
                report("finalize")
                self.sink.commit = die  # the Zarr sinks have cut their arrays by then
            self.sink.finalize(manifest)
            die()

    def action(context, batch):
        if (done := next(iterations)) == 8:
            started = time.monotonic()
            wait_until(lambda: context.checkpoints._committed == context.progress.chains)
            commits.append(time.monotonic() - started)
        elif done == 11:
            time.sleep(random.Random(life).random() * 1.5 * min(commits))
            die()

    after_each_iteration(setattr, action)
    mortal = dataclasses.replace(info, open=Mortal)
    run(target, sink=mortal, storage_options=options, commit_interval=0)


lives = []
for life in range(60):
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        live(life, lambda what: os.write(theirs, json.dumps(what).encode() + b"\n"))  # noqa: B023
        os._exit(0)
    os.close(theirs)
    with open(ours) as pipe:
        reports = [json.loads(line) for line in pipe]
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        print(json.dumps(lives))
        sys.exit(bool(status))
    lives.append(reports)
sys.exit("the run gets nowhere")
