"""Rules for what a sink promises with the optional fields of its `SinkInfo`."""

import contextlib
import os
from dataclasses import replace
from typing import cast

import numpy as np

from tracekit import EditableSink, SwappingSink
from tracekit_conformance import samples
from tracekit_conformance.driver import ModelledSink, partly_written
from tracekit_conformance.harness import Harness, NotChecked
from tracekit_conformance.rules import NotApplicable, require, require_same, rule
from tracekit_conformance.targets import add_users_files, require_kept


@rule(
    "correctness.plain-commits",
    "Show other readers each array at `manifest.shape_of`, after every commit.",
    needs="plain_readers_see_commits",
)
def plain_commits(harness: Harness) -> None:
    """During a run, the `plain_reader` sees only committed draws.

    Have the plain reader look at a run that has draws beyond its last commit.
    """
    if harness.info.plain_reader is None:
        raise NotChecked("the sink has no plain_reader")
    with partly_written(harness) as model:
        model.append(1, 4)
        with harness.info.plain_reader(harness.target) as tree:
            found = tree["posterior"]["x"].values
        require_same(found, model.values["posterior/x"][:, :3], "to the plain reader, 'x'")


@rule("correctness.swap", "Move the new trace in, and keep what `clear` would.", needs="swaps")
def swap(harness: Harness) -> None:
    """`replace_with` puts the new trace in place, and keeps the user's files.

    Replace a trace that has the user's files in it by one that is staged in another folder.
    """
    if harness.is_remote:
        raise NotApplicable("tracekit swaps only local traces")
    os.mkdir(folder := f"{harness.location}.staged")
    with harness.elsewhere(f"{folder}/{os.path.basename(harness.location)}") as staged:
        with partly_written(harness) as old, partly_written(staged, seed=1) as new:
            old.commit(final=True)
            new.commit(final=True)
        added = add_users_files(harness)
        with harness.open_sink(writable=True) as sink:
            sink.manifest()
            cast(SwappingSink, sink).replace_with(replace(staged.target, replaces=harness.target))
    old.committed = new.committed
    old.check()
    require_kept(harness, added, "`replace_with`")


@rule(
    "correctness.additions",
    "Return what `store_additions` was given, and keep it in `declare` and `commit`.",
    needs="keeps_additions",
    works_staged=True,
)
def additions(harness: Harness) -> None:
    """Added groups, variables and attributes come back, also after a resume.

    Add a group with a variable, and attributes. They must outlast a resume.
    """
    import xarray as xr

    added = xr.Dataset({"v": ("m", np.arange(4.0))})
    attrs = {"notes": {"": {"by": "the user"}}, "posterior": {"": {"a": "b"}, "x": {"unit": "m"}}}
    with partly_written(harness) as model:
        model.commit(final=True)
        for group, variables in (("notes", added), ("notes/inner", None), ("posterior", None)):
            model.call("store_additions", group, attrs.get(group, {}), variables, 2**20)
        for when in ("at first", "after a resume"):
            model.commit(final=True)
            model.check()
            with harness.open_sink(writable=False) as sink:
                sink.manifest()
                reader = cast(EditableSink, sink)
                groups = reader.added_groups()
                require(groups == ["notes", "notes/inner"], f"{when}, `added_groups` is {groups}")
                for group, expected in attrs.items():
                    found = reader.added_attrs(group)
                    require(found == expected, f"{when}, `added_attrs({group!r})` is {found}")
                stored = reader.added_variables("notes")
                require(stored is not None and stored.equals(added), f"{when}, 'notes/v' is lost")
            model.reopen(draws=14)


@rule(
    "correctness.staging",
    "Upload in `finalize`, and let a new writer find what an earlier one has staged.",
    needs="stages_remote",
    works_staged=True,
)
def staging(harness: Harness) -> None:
    """At a URL, a staged trace can be resumed, and appears when it is finalized.

    Commit at a URL, close, resume and finalize. Only then may the trace appear.
    """
    if not harness.is_remote:
        raise NotApplicable("the prefix is not a URL")
    with contextlib.closing(ModelledSink(harness)) as model:
        model.create()
        model.append(0, 3)
        model.commit()
        require(not harness.files.names(), "the trace appeared before it was finalized")
        model.reopen()
        require(samples.manifest_of(model.sink) == model.committed.manifest, "its commit was lost")
        model.commit(final=True)
    require(harness.files.names(), "the finalized trace was not uploaded")
    model.check()
