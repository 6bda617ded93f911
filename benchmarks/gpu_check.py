"""Test and measure tracekit on a GPU, in parts of under 10 minutes, the most telling cases first.

Each case has a process and a time limit of its own, and its result is stored at once. Run this
again to continue with the cases that have no result yet.

It installs nothing: this Python needs pytest-xdist and tracekit's dependencies, but not tracekit.
"""

import argparse
import contextlib
import importlib.metadata
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MORE_TO_RUN = 75
"""The exit code of a part that left some cases for the next."""
FULL = {"chains": 64, "warmup": 300, "draws": 300}
SMALL = {"chains": 4, "warmup": 60, "draws": 60}
LONGER = 4
"""How many times the draws the run has with which device memory is compared."""
MIN_GAIN = 3
MAX_STORAGE_SHARE = 0.02


def tests():
    """Return the arguments that run the tests side by side, as they mostly compile."""
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-n", "auto", "--maxprocesses", "12"]
    return ["-m", "pytest", *options, "tests/gpu/test_gpu.py"]


def measure(case, **arguments):
    return [str(ROOT / "benchmarks/gpu_cases.py"), case, json.dumps(arguments)]


def cases(*, rehearsal):
    """Return the arguments of Python for each case, by name."""
    usual = SMALL if rehearsal else FULL
    irt = {"model": "irt", **usual}
    indexed = {"model": "indexed", **usual, "rows": 1000 if rehearsal else 100_000}
    found = {
        "device": measure("device"),
        "tests": tests(),
        "kill and resume": measure("resume", **usual),
        "irt": measure("tracekit", **irt),
        "irt, NumPyro": measure("numpyro", **irt),
        "irt, longer": measure("tracekit", **irt | {"draws": LONGER * usual["draws"]}),
        "indexed": measure("tracekit", **indexed),
        "indexed, not reproducible": measure("tracekit", **indexed, reproducible=False),
        "indexed, NumPyro": measure("numpyro", **indexed),
        "PyMC": measure("tracekit", model="pymc", **usual),
        "a step, 100, one chain": measure("step", name="100", chains=1),
    }
    if rehearsal:  # The others differ only in their size or precision.
        return found
    found["wide"] = measure("wide", warmup=100, draws=50)
    found["wide, longer"] = measure("wide", warmup=100, draws=LONGER * 50)
    found["a step, wide, 4 chains"] = measure("step", name="wide", chains=4)
    variants = {
        "float32": {"precision": "float32"},
        "4 chains": {"chains": 4},
        "1024 chains": {"chains": 1024},
    }
    for name, changes in variants.items():
        found[f"irt, {name}"] = measure("tracekit", **irt | changes)
        found[f"irt, {name}, NumPyro"] = measure("numpyro", **irt | changes)
    return found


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


def run_case(arguments, seconds):
    """Return how a case ended, with the figures that it printed last, or else its last words."""
    started, pipe = time.monotonic(), subprocess.PIPE
    options = {"cwd": ROOT, "stdout": pipe, "stderr": pipe, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        try:
            printed, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"outcome": "timed out", "took": seconds}
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its own children would hold the GPU.
                os.killpg(process.pid, signal.SIGKILL)
    result = {"outcome": "ok", "took": round(time.monotonic() - started)}
    if process.returncode:
        return result | {"outcome": "failed", "output": (printed + errors)[-4000:]}
    last_line = printed.strip().rpartition("\n")[2]
    return result | (json.loads(last_line) if last_line.startswith("{") else {})


def run_part(commands, record, *, seconds, case_seconds):
    """Run cases that have no result in `record` yet, while there is time. Return all results."""
    lines = record.read_text().splitlines() if record.exists() else []
    results = {result["case"]: result for result in map(json.loads, lines)}
    last_start = time.monotonic() + seconds - case_seconds
    for place, name in enumerate([name for name in commands if name not in results]):
        if place and time.monotonic() > last_start:
            break
        print(f"{name}: ", end="", flush=True)
        results[name] = result = {"case": name, **run_case(commands[name], case_seconds)}
        with record.open("a") as file:
            print(json.dumps(result), file=file)
        record.with_suffix(".md").write_text(report(results))
        print(f"{result['outcome']}, {result['took']} s", result.get("output", ""), flush=True)
        if name == "device" and result["outcome"] != "ok":
            record.unlink()  # Nothing else can run, and the next part must ask again.
            break
    return results


def faults_of(results):
    found = [
        f"{name!r} {result['outcome']}."
        for name, result in results.items()
        if result["outcome"] not in ("ok", "skipped")
        and (name, result["outcome"]) != ("indexed, NumPyro", "timed out")  # It takes minutes.
    ]

    def figure(name, key):
        return results.get(name, {}).get(key, math.nan)  # A comparison with NaN is false.

    for name in ("irt", "wide"):
        if figure(f"{name}, longer", "device_mib") > 1.05 * figure(name, "device_mib"):
            found.append(f"On {name}, device memory grows with the draws.")
    if figure("device", "device") == "cpu":  # A rehearsal is too small for the other targets.
        return found
    if figure("irt", "ess_per_second") < MIN_GAIN * figure("irt, NumPyro", "ess_per_second"):
        found.append(f"On irt, ESS a second is under {MIN_GAIN} times NumPyro's.")
    for name in results:  # wide makes draws faster than a sink writes them.
        if not name.startswith("wide") and figure(name, "storage_share") > MAX_STORAGE_SHARE:
            found.append(f"{name!r} spends over {MAX_STORAGE_SHARE:.0%} of its time on storage.")
    return found


def report(results):
    """Return the results so far as a table for the docs."""
    machine = results.get("device", {})
    columns = {
        "ess_per_second": ("ESS a second", ",.1f"),
        "useful_per_second": ("useful gradients a second", ",.0f"),
        "device_mib": ("peak device MiB", ",.0f"),
        "host_mib": ("peak host MiB", ",.0f"),
        "storage_share": ("time on storage", ".1%"),
    }
    lines = [
        f"On {machine.get('device')}, with JAX {machine.get('jax')}. Runs are in float64 unless "
        "they say otherwise, and ESS a second includes compiling.\n",
        f"| case | outcome | seconds | {' | '.join(title for title, _ in columns.values())} |",
        "| --- " * (3 + len(columns)) + "|",
    ]
    for name, result in results.items():
        cells = [
            format(result[key], form) if key in result else "" for key, (_, form) in columns.items()
        ]
        outcome = ": ".join(filter(None, [result["outcome"], result.get("note")]))
        lines.append(f"| {name} | {outcome} | {result['took']} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", *faults_of(results), ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at a small size")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("gpu-check.jsonl"),
        help="gets a line for each case; the table goes beside it, as .md",
    )
    parser.add_argument("--seconds", type=int, default=570, help="the limit for this part")
    parser.add_argument("--case-seconds", type=int, default=150, help="the limit for each case")
    parser.add_argument("--only", action="append", metavar="CASE", help="repeatable")
    parser.add_argument("--first", metavar="CASE", help="leave out the cases before this one")
    options = parser.parse_args()
    commands = cases(rehearsal=options.cpu)
    if unknown := {*(options.only or ()), options.first or "device"} - commands.keys():
        parser.error(f"there is no case {unknown.pop()!r}. Choose from {list(commands)}.")
    names = options.only or list(commands)[list(commands).index(options.first or "device") :]
    commands = {name: commands[name] for name in ["device", *names]}
    os.environ["TRACEKIT_GPU_PLATFORM"] = "cpu" if options.cpu else "cuda"
    os.environ["JAX_PLATFORMS"] = "cpu" if options.cpu else "cuda,cpu"  # With no GPU, JAX raises.
    with tempfile.TemporaryDirectory() as folder:
        make_importable(folder)
        os.environ["TRACEKIT_COMPILE_CACHE"] = "off"  # NumPyro has none.
        limits = {
            "seconds": options.seconds,
            "case_seconds": min(options.case_seconds, options.seconds),
        }
        results = run_part(commands, options.output, **limits)
    print(f"\n{report(results)}This is also in {options.output.with_suffix('.md')}.")
    if left := [name for name in commands if name not in results]:
        print(f"{len(left)} cases are left. Run this again, or elsewhere with --first {left[0]!r}.")
    sys.exit(1 if faults_of(results) else MORE_TO_RUN if left else 0)


if __name__ == "__main__":
    main()
