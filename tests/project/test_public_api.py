"""Programs written against a release must keep working, so its surface is pinned."""

import dataclasses
import inspect
from pathlib import Path

import typer

import tracekit
import tracekit_conformance
from tracekit.cli import app

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(name, thing):
    if isinstance(thing, staticmethod):
        thing = thing.__func__
    if inspect.isfunction(thing):
        yield name + signature(thing)
    elif not inspect.isclass(thing) or not thing.__module__.startswith("tracekit"):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        made_by_users = not getattr(thing, "_is_protocol", False) and thing is not tracekit.Trace
        yield name + (signature(thing) if made_by_users else "")
        fields = (
            [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        for member in sorted({*vars(thing), *fields}):
            if not member.startswith("_"):
                yield from describe(
                    f"{name}.{member}", None if member in fields else vars(thing)[member]
                )


def surface():
    for package in (tracekit, tracekit.sinkkit, tracekit_conformance):
        for name in package.__all__:
            yield from describe(f"{package.__name__}.{name}", getattr(package, name))
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        yield f"$ tracekit {name} {' '.join(flags)}"


def test_names_signatures_and_flags_are_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_package_offers_no_names_beyond_its_public_ones():
    offered = {
        n for n, v in vars(tracekit).items() if not n.startswith("_") and not inspect.ismodule(v)
    }
    assert offered == set(tracekit.__all__)
