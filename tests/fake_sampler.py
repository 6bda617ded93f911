"""A `Sampler` in NumPy, with which the run loop is tested without compiling anything.

It is also the shortest example of the interface. Each chain is an AR(1) series whose stationary
distribution is a standard normal. The noise depends on the seed, the chain and the iteration that
the *state* has reached, so a checkpoint that does not match the stored draws changes the result.
"""

import contextlib
import dataclasses
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tracekit
from tracekit.format.checkpoint import load_probes
from tracekit.format.fit import Fit, SiteRecord
from tracekit.samplers.interface import Compiled, MemoryNeeds, SamplerFactory, WarmupReport

MAX_BLOCK = 50
STATS = {"lp": "float64", "diverging": "bool"}
OPTIONS = {"draws": 60, "warmup": 55, "chains": 2, "save_warmup": True, "progress": False}


@dataclass(frozen=True)
class Fake(SamplerFactory):
    """What a test passes to `tracekit.sample` in place of a model."""

    size: int = 3
    correlation: float = 0.5
    means: tuple[float, ...] = (0.0,)
    """The chains take these in turn."""
    diverge_every: int = 2**62
    """Such iterations also count as having reached the maximum tree depth."""
    before_iteration: Callable[[range, int], object] = lambda chains, iteration: None
    """It is called with the batch and its iterations so far, warmup included."""
    max_block: int = MAX_BLOCK
    device: str = "cpu"

    @contextlib.contextmanager
    def prepare(self, request, machines):
        yield FakeSampler(self, request.settings)


def slow(seconds, **options):
    """Return a fake that takes at least so long for each iteration."""
    return Fake(before_iteration=lambda *_: time.sleep(seconds), **options)


def run(target, fake=None, **options):
    """Start or resume a short, silent run."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Stopped by")
        return tracekit.sample(fake or Fake(), target, **{"resume": True, **OPTIONS, **options})


class FakeSampler:
    def __init__(self, fake, settings):
        size = min(settings.group_size or 1, settings.chains)
        method = "vectorized" if size > 1 else settings.chain_method.replace("auto", "parallel")
        self.fake, self.examiner = fake, FakeExaminer(fake)
        self.settings = dataclasses.replace(
            settings, adaptation="stan", chain_method=method, group_size=size
        )

    def describe(self):
        place = {
            "device": self.fake.device,
            "processor": "any",
            "versions": {"numpy": np.__version__},
        }
        return {"kernel": "AR(1)", "precision": "float64", **place}

    def fit(self):
        sites = {"x": SiteRecord("continuous", (self.fake.size,))}
        return Fit(library="numpy", sites=sites, latents=["x"])

    def schema(self, stored):
        settings = self.settings
        stats = [
            tracekit.Variable(n, (), dtype, group="sample_stats") for n, dtype in STATS.items()
        ]
        return tracekit.Schema(
            chains=settings.chains,
            draws=settings.draws // settings.thin,
            warmup=settings.warmup // settings.thin if settings.save_warmup else 0,
            variables=[tracekit.Variable("x", (self.fake.size,)), *stats],
        )

    def compile(self, *, may_shrink):
        state_bytes = 8 * self.fake.size * self.settings.batch_size
        needs = MemoryNeeds(2 * self.fake.max_block * state_bytes, state_bytes, 1, on_cpu=True)
        return Compiled(needs)

    def use_devices(self, count):
        assert count == 1

    def start(self, chains):
        position = np.zeros((len(chains), self.fake.size))
        return {"chains": np.array(chains), "iteration": np.array(0), "position": position}

    def advance(self, state, limits, device, spare):
        fake, chains, position = self.fake, state["chains"], state["position"]
        count = min(limits.stop - limits.first, limits.max_work, fake.max_block)
        means = np.take(fake.means, chains, mode="wrap")[:, None]
        kept, divergences = [], 0
        for step in range(count):
            iteration = int(state["iteration"]) + step
            fake.before_iteration(range(chains[0], chains[-1] + 1), iteration)
            seeds = [(self.settings.seed, chain, iteration) for chain in chains]
            noise = np.array([np.random.default_rng(s).normal(size=fake.size) for s in seeds])
            position = fake.correlation * position + (1 - fake.correlation**2) ** 0.5 * noise
            diverged = (iteration + 1) % fake.diverge_every == 0
            divergences += diverged
            if (limits.first + step + 1) % limits.keep_every == 0:
                lp = -(position**2).sum(axis=1) / 2
                kept.append((position + means, lp, np.full(len(chains), diverged)))
        block = FakeBlock(limits.first + count, count, kept, np.full(len(chains), divergences))
        return {**state, "iteration": state["iteration"] + count, "position": position}, block

    def take_failures(self):
        return Counter()

    def state_to_arrays(self, state):
        return state

    def state_from_arrays(self, arrays):
        return dict(arrays)


class FakeExaminer:
    def __init__(self, fake):
        self.fake = fake

    def measure_rounding(self, state):
        return 0.0

    def exact_supports(self):
        return {}

    def probe(self, state):
        return {"correlation": self.fake.correlation}

    def probe_differences(self, probes):
        return ["the correlation differs" for probe in probes[:1] if probe != self.probe(None)]

    def landmarks(self):
        return []

    def prior_only(self):
        return []

    def differences(self, store):
        return self.probe_differences(load_probes(store.manifest, store.read_region))


class FakeBlock:
    warmup = WarmupReport()

    def __init__(self, iterations, work, rows, divergences):
        self.iterations, self.work, self.kept, self._rows = iterations, work, len(rows), rows
        self.divergences = self.saturated = divergences
        self.step_size = np.full(len(divergences), 0.5)

    def draws(self, chains, skip):
        """Yield two draws at a time, as a real sampler's block comes in parts too."""
        for first in range(skip, self.kept, 2):
            columns = zip(*self._rows[first : first + 2], strict=True)
            x, *stats = (np.stack(column, axis=1) for column in columns)
            yield {"posterior": {"x": x}, "sample_stats": dict(zip(STATS, stats, strict=True))}
