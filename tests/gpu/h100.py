"""Compiling tracekit's programs for an H100 on a machine with no card, and reading the result."""

import contextlib
import functools
import re
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
from jax.experimental.topologies import get_topology_desc
from jax.extend.core import jaxpr_as_fun

_KERNELS = {"fusion", "custom-call", "copy", "sort"}
_PRODUCT = re.compile(r' dot\(|"__cublas\$(gemm|lt\$matmul)')
_FULL_PRECISION = re.compile(r'highest,highest|"HIGHEST","HIGHEST"')
_INSTRUCTION = re.compile(r" = .*?[})\]] ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:calls|body|condition|to_apply)=%([\w.-]+)|computations=\{([^}]*)\}")


@functools.cache
def _sharding():
    card = Path(__file__).with_name("h100.txtpb").read_text()
    topology = get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


@contextlib.contextmanager
def collecting_programs(*, stop_at=None):
    """Make tracekit prepare for a GPU. Yield a dict that gains each program that it compiles.

    They still run on the CPU. With `stop_at`, the block ends before that program is compiled.
    """
    programs, traces = {}, {}
    lower, compile_for_cpu = jax.stages.Traced.lower, jax.stages.Lowered.compile

    class Stop(BaseException):
        pass

    def noting_trace(traced, **options):
        lowered = lower(traced, **options)
        traces[lowered] = traced, options
        return lowered

    def noting_options(lowered, options):
        name = traces[lowered][0].fun_name
        number = sum(title.startswith(name) for title in programs)
        title = f"{name} {number + 1}" if number else name
        programs[title] = Program(*traces[lowered], options)
        if title == stop_at:
            raise Stop
        return compile_for_cpu(lowered, options | {"xla_backend_optimization_level": 0})

    with (
        mock.patch("tracekit.models.compiling.target_platform", return_value="gpu"),
        mock.patch.object(jax.stages.Traced, "lower", noting_trace),
        mock.patch.object(jax.stages.Lowered, "compile", noting_options),
        contextlib.suppress(Stop),
    ):
        yield programs


class Program:
    """A traced program with tracekit's options for it. It is compiled when first looked at."""

    def __init__(self, traced, lowering, options):
        self._traced, self._lowering, self._options = traced, lowering, options
        self._x64 = jax.enable_x64.value  # Lowering needs the precision in which it was traced.

    def _lower(self):
        jaxpr, places = self._traced.jaxpr, _sharding()
        inputs = jax.tree.leaves(self._traced.args_info)
        donated = [place for place, argument in enumerate(inputs) if argument.donated]
        function = jax.jit(
            jaxpr_as_fun(jaxpr), in_shardings=places, out_shardings=places, donate_argnums=donated
        )
        with jax.enable_x64(self._x64):
            return function.trace(*jaxpr.in_avals).lower(**self._lowering)

    @functools.cached_property
    def _compiled(self):
        """The executable, and its PTX."""
        with tempfile.TemporaryDirectory() as folder:
            dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
            compiled = self._lower().compile(self._options | dump)
            ptx = "".join(path.read_text() for path in Path(folder).glob("*.ptx"))
        assert ".entry" in ptx, "XLA wrote no PTX"
        return compiled, ptx

    def tf32(self):
        """Return the instructions that round to TF32, and the products that are allowed to.

        The second matters because a real card may choose other kernels than these.
        """
        compiled, ptx = self._compiled
        products = filter(_PRODUCT.search, compiled.as_text().splitlines())
        allowed = ["allowed" for line in products if not _FULL_PRECISION.search(line)]
        return {*re.findall(r"\b(?:wgmma|mma|cvt)\.\S*tf32\S*", ptx), *allowed}

    def atomics(self):
        """Return the atomic instructions on floating-point numbers."""
        return set(re.findall(r"\b(?:atom|red)\.\S*\.f(?:16|32|64)\b", self._compiled[1]))

    def host_callbacks(self):
        """Return the calls back into Python. Only with a card can they be lowered for one."""
        with jax.enable_x64(self._x64):
            text = self._traced.lower().as_text()
        return set(re.findall(r"custom_call @(\w*callback\w*)", text))

    def device_bytes(self):
        """Return the memory of the arguments, the results and the scratch."""
        sizes = self._compiled[0].memory_analysis()
        return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes

    def scratch_bytes(self):
        return self._compiled[0].memory_analysis().temp_size_in_bytes

    def sorts(self):
        return re.findall(r" sort\(|__cub\$\w+", self._compiled[0].as_text())

    def cost_of_leapfrog_loop(self):
        """Count the kernels and the waits for the host in one turn of the loop that leapfrogs.

        That is the innermost loop of unknown length that computes a gradient. The device waits at
        each test of such a loop, and at each branch. A loop within it counts as one turn.
        """
        text = self._compiled[0].as_text()
        bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", text, re.MULTILINE))

        def called(line):
            names = ",".join(one + several for one, several in _CALLED.findall(line))
            return re.findall(r"[\w.-]+", names)

        def reached(line):
            inner = [each for name in called(line) for each in bodies[name].splitlines()]
            return [line, *(found for each in inner for found in reached(each))]

        def cost(line):
            kind = _INSTRUCTION.search(line).group(1)
            if kind not in ("while", "conditional", "call"):
                return Counter(kernels=kind in _KERNELS)
            inner = (cost(each) for name in called(line) for each in bodies[name].splitlines())
            total = sum(inner, Counter())
            if turns := re.search(r'known_trip_count":\{"n":"(\d+)', line):
                return Counter({name: int(turns.group(1)) * n for name, n in total.items()})
            return total + Counter(waits=kind != "call")

        loops = [
            reached(line)
            for line in text.splitlines()
            if " while(" in line and "known_trip_count" not in line
        ]
        with_gradient = [lines for lines in loops if any("transpose(jvp" in x for x in lines)]
        return cost(min(with_gradient, key=len)[0])
