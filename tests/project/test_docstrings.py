"""Every module and class has a docstring, and so does every function that others may use."""

import ast

from support import ROOT

SOURCES = [p for f in ("tracekit", "plugins", "conformance") for p in (ROOT / f).rglob("*.py")]


def documented_nodes():
    for path in SOURCES:
        module = ast.parse(path.read_text())
        yield path.relative_to(ROOT), module
        for node in module.body:
            is_shared = isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
            if is_shared or isinstance(node, ast.ClassDef):
                yield f"{path.relative_to(ROOT)}: {node.name}", node


def test_each_docstring_exists_and_starts_with_a_whole_sentence():
    first_lines = {
        str(name): (ast.get_docstring(node) or "").partition("\n")[0]
        for name, node in documented_nodes()
    }
    assert len(first_lines) > len(SOURCES) > 0
    assert [name for name, line in first_lines.items() if not line.endswith((".", '."'))] == []
