"""Sample a trace several times larger than the memory that it takes, and print both sizes."""

import resource
import sys
import tempfile
from pathlib import Path

import numpyro
import numpyro.distributions as dist

import tracekit


def model():
    x = numpyro.sample("x", dist.Normal().expand([300]))
    y = numpyro.sample("y", dist.Normal().expand([300]))
    numpyro.deterministic("z", x[:, None] * y)


if __name__ == "__main__":
    # Not under /tmp, which on some systems is memory.
    with tempfile.TemporaryDirectory(suffix=".zarr", prefix="demo-", dir=".") as folder:
        trace = tracekit.sample(model, folder, warmup=200)
        series = trace.posterior["z"][:, :, 0, 0].values
        size = sum(file.stat().st_size for file in Path(folder).rglob("*"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"\nz[0, 0], read back: mean {series.mean():.2f}, sd {series.std():.2f} (truth: 0 and 1)")
    print(f"Trace on disk: {size / 2**20:6,.0f} MiB (now removed)")
    print(
        f"Peak memory:   {peak / 2**20:6,.0f} MiB, so the trace is {size / peak:.1f} times as large"
    )
