"""Write docs/api.md from the code's signatures and docstrings: `python docs/generate_api.py`.

It reads the source instead of importing it, so every version of Python gives the same text.
"""

import ast
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"

INTRODUCTION = """\
# API reference

<!-- Do not edit this page. Edit the docstrings, and run `python docs/generate_api.py`. -->
<!-- fmt:off -->

These are all the public names. Every submodule of `tracekit` is private, apart from `sinkkit`.
[Concepts](concepts.md) defines the terms.
A `Location` is a path or a URL, and a `Client` is a `dask.distributed.Client`.
"""

# Each section has a title, an introduction, a package, and its names. No names means all of them.
SECTIONS = [
    (
        "Sampling",
        "See [Sampling](sampling.md) and [PyMC](other-tools.md#pymc).",
        "tracekit",
        "sample StanModel LogDensity pymc_sampler pymc_backend",
    ),
    ("Reading a trace", "See [Traces](traces.md).", "tracekit", "open concat Trace"),
    ("The verdict", "See [The verdict](convergence.md).", "tracekit", "diagnose Verdict Finding"),
    (
        "Analysing a trace",
        "See [Analysis](analysis.md).",
        "tracekit",
        "summary report log_likelihood posterior_predictive loo compare loo_pit prior_predictive "
        "log_prior prior_sensitivity export",
    ),
    (
        "Looking after a trace",
        "See [Sinks and integrity](sinks.md).",
        "tracekit",
        "convert verify remove sinks",
    ),
    (
        "Writing from another sampler",
        "See [Traces](traces.md).",
        "tracekit",
        "Schema Variable TraceWriter",
    ),
    (
        "Errors",
        "Every error derives from `TracekitError`, and every warning is a `TracekitWarning`.",
        "tracekit",
        "TracekitError InputError BudgetError ModelError TargetError ResumeError SinkError "
        "FormatError ClusterError BackpressureTimeout TracekitWarning",
    ),
    (
        "The sink protocol",
        "See [Writing an adapter](adapters.md) and [The protocol](adapters.md#the-protocol).",
        "tracekit",
        "TraceSink ConcurrentSink SwappingSink EditableSink SinkInfo hookimpl note_progress "
        "Target Layout ArraySpec Manifest Block Piece Region split_region",
    ),
    ("Helpers for adapters", "See [Writing an adapter](adapters.md).", "tracekit.sinkkit", ""),
    ("Testing an adapter", "See [Conformance](conformance.md).", "tracekit_conformance", ""),
]


class Module:
    """The source of one of this project's modules."""

    def __init__(self, name: str) -> None:
        stems = [folder / name.replace(".", "/") for folder in (ROOT, ROOT / "conformance")]
        files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
        text = next(filter(Path.exists, files)).read_text("utf-8")
        self.lines, self.body = text.splitlines(), ast.parse(text).body
        # A name that is imported on first use is shown to type checkers under an `if`.
        self.body += [line for node in self.body if isinstance(node, ast.If) for line in node.body]

    def public_names(self) -> list[str]:
        """Return the names in `__all__`."""
        return next(ast.literal_eval(n.value) for n in self.body if name_of(n) == "__all__")

    def describe(self, name: str, prefix: str) -> Iterator[str]:
        """Yield the paragraphs on a name, following imports to the module that defines it."""
        for node, docstring in with_docstrings(self.body):
            if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
                yield from Module(node.module).describe(name, prefix)
            elif name_of(node) == name:
                yield f"### `{prefix}{name}`"
                if isinstance(node, ast.ClassDef):
                    yield from self._describe_class(node, docstring)
                else:
                    yield from (code_block(self._declaration(node)), docstring)

    def _describe_class(self, cls: ast.ClassDef, docstring: str) -> Iterator[str]:
        members = {name_of(node): (node, text) for node, text in with_docstrings(cls.body)}
        public = {name: each for name, each in members.items() if re.match("[a-z]", name)}
        fields = {name: each for name, each in public.items() if not is_function(each[0])}
        lines = [self._declaration(node) for node, _ in fields.values()]
        if "__init__" in members and cls.name != "Trace":  # Users never construct a `Trace`.
            lines += [*([""] if lines else []), self._declaration(members["__init__"][0])]
        header = self._declaration(cls)
        body = textwrap.indent("\n".join(lines), "    ")
        yield from (code_block(f"{header}:\n{body}" if body else header), docstring)
        yield "\n".join(f"- `{name}`: {text}" for name, (_, text) in fields.items() if text)
        for name, (node, text) in public.items():
            if name not in fields and (text or not name.startswith(("test_", "pytest_"))):
                yield from (f"#### `{cls.name}.{name}`", code_block(self._declaration(node)), text)

    def _declaration(self, node: ast.stmt) -> str:
        """Return an assignment, or a definition without its body, as the source has it."""
        last = node.body[0].lineno - 1 if hasattr(node, "body") else node.end_lineno
        text = textwrap.dedent("\n".join(self.lines[node.lineno - 1 : last]))
        text = re.sub(r"\s+# .*", "", text).rstrip().removesuffix(":")
        for annotation in quoted_annotations(node):
            text = text.replace(f'"{annotation}"', annotation)
        decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
        shown = [f"@{each}" for each in decorators if each != "preserve_interrupts()"]
        return "\n".join([*shown, text])


def name_of(node: ast.stmt) -> str:
    """Return the name that a statement defines, or "" if it defines none."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
    return ""


def is_function(node: ast.stmt) -> bool:
    """Return whether a statement defines a function, a method or a property."""
    return isinstance(node, ast.FunctionDef)


def quoted_annotations(node: ast.stmt) -> Iterator[str]:
    """Yield the types that a function's signature or a field has in quotes."""
    holders = [node, *ast.walk(node.args)] if is_function(node) else [node]
    for holder in holders:
        annotation = getattr(holder, "annotation", None) or getattr(holder, "returns", None)
        if annotation and "Literal" not in ast.unparse(annotation):
            constants = [n.value for n in ast.walk(annotation) if isinstance(n, ast.Constant)]
            yield from (value for value in constants if isinstance(value, str))


def with_docstrings(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, str]]:
    """Yield each statement with its docstring, as Markdown."""
    for node, following in itertools.pairwise([*body, ast.Pass()]):
        # An assignment's docstring comes after it.
        holder = node if hasattr(node, "name") else ast.Module([following], [])
        yield node, "\n\n".join(map(as_markdown, (ast.get_docstring(holder) or "").split("\n\n")))


def as_markdown(paragraph: str) -> str:
    """Return a paragraph of a docstring as one line or, if it has the arguments, as a list."""
    if not paragraph.startswith("Args:"):
        return " ".join(paragraph.split())
    entries = (" ".join(each.split()) for each in re.split(r"\n {4}(?=\w)", paragraph)[1:])
    return "\n".join(re.sub(r"(.*?): ", r"- `\1`: ", entry, count=1) for entry in entries)


def conformance_rules() -> str:
    """Return a table of the suite's rules, each with the first line of its check's docstring."""
    rows = []
    for file in (ROOT / "conformance").rglob("*.py"):
        for node in ast.parse(file.read_text("utf-8")).body:
            match getattr(node, "decorator_list", None):
                case [ast.Call(func=ast.Name(id="rule"), args=[ast.Constant(value=name), *_])]:
                    rows.append(f"| `{name}` | {ast.get_docstring(node).splitlines()[0]} |")
    return "\n".join(
        ["| id | rule |", "| --- | --- |", *sorted(rows, key=lambda row: row.split("`")[1])]
    )


def code_block(code: str) -> str:
    """Return code as a block of Markdown."""
    return f"```python\n{code}\n```"


def page_text() -> str:
    """Return the whole page."""
    paragraphs = [INTRODUCTION]
    links = (f"- [{title}](#{title.lower().replace(' ', '-')})" for title, *_ in SECTIONS)
    paragraphs.append("\n".join(links))
    for title, introduction, package, names in SECTIONS:
        paragraphs += [f"## {title}", introduction]
        module = Module(package)
        for name in names.split() or module.public_names():
            paragraphs += module.describe(name, f"{package}.")
    paragraphs += ["### Conformance rules", conformance_rules()]
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text(), "utf-8")
