"""Run the GPU tests and a benchmark beside NumPyro, and write a table for the docs.

It installs nothing: this Python needs pytest and tracekit's dependencies, but not tracekit.
"""

import argparse
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
"""The time for everything. A case that would take longer is reported as not finished."""
FULL = {"chains": [64, 4, 1024], "iterations": 300}
SMALL = {"chains": [4], "iterations": 60}
LONGER = 4
"""How many times the draws the second run has, with which device memory is compared."""


def make_importable(folder):
    """Let child processes import this checkout, and find its sinks through their entry points."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    paths = [ROOT, ROOT / "plugins", ROOT / "conformance", *filter(None, sys.path)]
    if not importlib.metadata.entry_points(group="tracekit"):
        (record := Path(folder, "tracekit_mcmc.dist-info")).mkdir()
        (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}")
        sinks = (f"{name} = {path}" for name, path in project["entry-points"]["tracekit"].items())
        (record / "entry_points.txt").write_text("\n".join(["[tracekit]", *sinks]))
        paths.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ["TRACEKIT_COMPILE_CACHE"] = f"{folder}/compiled"  # Each shape starts cold.


def run_case(name, deadline, exit_code=0, **arguments):
    """Return what a case of gpu_cases.py prints, or an empty dict if the time runs out."""
    print(f"Measuring {name} {arguments}", flush=True)
    command = [sys.executable, ROOT / "benchmarks/gpu_cases.py", name, json.dumps(arguments)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return {}
    if done.returncode != exit_code:
        sys.exit(f"The case {name!r} ended with the exit code {done.returncode}.")
    return json.loads(done.stdout or "{}")


def row(chains, draws, ours, theirs):
    """Return a line of the table."""
    if not ours:
        return f"| {chains:,} × {draws:,} | not finished | | | | |"
    rate, peer = ours["ess_per_second"], ["", ""] if theirs is None else ["not finished", ""]
    if theirs:
        peer = [f"{theirs['ess_per_second']:,.1f}", f"{rate / theirs['ess_per_second']:.1f}"]
    memory, storage = f"{ours['device_mib']:,.0f}", f"{ours['storage_share']:.1%}"
    return f"| {chains:,} × {draws:,} | {' | '.join([f'{rate:,.1f}', *peer, memory, storage])} |"


def benchmark(folder, deadline, chains, iterations):
    """Return the lines of the report, and the promises that were not kept."""
    usual = {"chains": chains[0], "warmup": iterations, "draws": iterations}
    ours = run_case("tracekit", deadline, **usual)
    longer = run_case("tracekit", deadline, **usual | {"draws": LONGER * iterations})
    run_case("die", deadline, -signal.SIGKILL, folder=folder, **usual)
    resumed = run_case("resume", deadline, folder=folder, **usual)
    if not (ours and longer and resumed):
        sys.exit(f"Even the first cases took over {SECONDS} seconds.")
    rows = {
        (chains[0], iterations): (ours, run_case("numpyro", deadline, **usual)),
        (chains[0], LONGER * iterations): (longer, None),
    }
    for count in chains[1:]:
        sizes = usual | {"chains": count}
        rows[count, iterations] = [run_case(n, deadline, **sizes) for n in ("tracekit", "numpyro")]
    promises = {
        "The resumed run differs from the unbroken one.": resumed["identical"],
        "The kill came after the last draw.": resumed["kept"] < iterations,
        "Device memory grows with the draws.": longer["device_mib"] <= 1.05 * ours["device_mib"],
    }
    return [
        f"irt_2pl with {iterations} warmup iterations, compiling included. The longer run finds "
        "its programs in the cache.\n",
        "| chains × draws | ESS/s | NumPyro's | ratio | peak device MiB | time on storage |",
        "| --- | --- | --- | --- | --- | --- |",
        *(row(*size, *rows[size]) for size in sorted(rows)),
        f"\nKilled after {resumed['kept']} of {iterations} draws and resumed, the run is "
        f"{'' if resumed['identical'] else 'not '}bitwise identical to an unbroken one.",
    ], [fault for fault, is_kept in promises.items() if not is_kept]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at a small size")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    os.environ["TRACEKIT_GPU_PLATFORM"] = "cpu" if options.cpu else "cuda"
    with tempfile.TemporaryDirectory() as folder:
        make_importable(folder)
        machine = run_case("device", deadline)
        if machine["device"] == "cpu" and not options.cpu:
            sys.exit("JAX sees no GPU. Install jax[cuda13] or jax[cuda12], or pass --cpu.")
        tests = [sys.executable, "-m", "pytest", "-q", "--noconftest", "tests/gpu/test_gpu.py"]
        have_failed = subprocess.run(tests, cwd=ROOT).returncode
        lines, faults = benchmark(folder, deadline, **SMALL if options.cpu else FULL)
    report = "\n".join([f"On {machine['device']}, with JAX {machine['jax']}:", *lines, ""])
    options.output.write_text(report)
    print(f"\n{report}\nThis is also in {options.output}.")
    sys.exit(" ".join(faults + ["A GPU test failed."] * bool(have_failed)) or 0)


if __name__ == "__main__":
    main()
