"""Finding things in the text of a Stan program that Stan has already accepted."""

import re
from collections.abc import Callable

_COMMENT_OR_STRING = r'//.*|/\*[\s\S]*?\*/|"[^"\n]*"'
_INCLUDE = re.compile(rf"""#include\s+["<']?([^">'\s]+)[">']?|{_COMMENT_OR_STRING}""")


def with_includes(text: str, read: Callable[[str], str]) -> str:
    """Return a program with the text of each included file in place of its `#include`."""

    def expand(found: re.Match[str]) -> str:
        return f"{with_includes(read(found[1]), read)}\n" if found[1] else found[0]

    return _INCLUDE.sub(expand, text)


def without_generated_quantities(text: str) -> str:
    """Return a program up to that block, which is the last."""
    block = re.search(r"\bgenerated\s+quantities\s*{", _only_code(text))
    return text[: block.start()] if block else text


def has_derived_blocks(text: str) -> bool:
    """Return whether a program has transformed parameters or generated quantities."""
    return bool(re.search(r"\b(transformed\s+parameters|generated\s+quantities)", _only_code(text)))


def has_complex_numbers(text: str) -> bool:
    """Return whether a program declares any."""
    return bool(re.search(r"\bcomplex(_vector|_row_vector|_matrix)?\b", _only_code(text)))


def line_of_data(text: str, name: str) -> int | None:
    """Return the line that declares a variable of the data, if this text has it."""
    found = re.search(rf"(?s)\bdata\s*{{.*?\b{name}\b", _only_code(text))
    return text.count("\n", 0, found.end()) + 1 if found else None


def _only_code(text: str) -> str:
    return re.sub(_COMMENT_OR_STRING, lambda found: " " * len(found[0]), text)
