"""Rules for what opening, clearing and closing do to a target, and to the user's files near it."""

import contextlib
from collections.abc import Mapping

import tracekit
from tracekit_conformance import samples
from tracekit_conformance.calls import require_forgotten
from tracekit_conformance.driver import ModelledSink, partly_written
from tracekit_conformance.harness import Harness, NotChecked
from tracekit_conformance.rules import NotApplicable, RuleFailed, explain, require, rule
from tracekit_conformance.stored_files import StoredFiles

_TEXT = b"These are the user's own notes.\n" * 40


def stored_files(harness: Harness) -> StoredFiles:
    """Return the files at the harness's location, if they can be reached without the sink."""
    try:
        (files := harness.files).tops()
    except (ImportError, ValueError, TypeError) as error:
        raise NotChecked(f"fsspec cannot list the sink's files: {error}") from error
    return files


def add_users_files(harness: Harness) -> dict[str, bytes]:
    """Put files beside a trace and, if it is a folder, in it. Return them."""
    files = stored_files(harness)
    names = [".bak", "-notes.txt", "2/notes.txt"]
    if any(name.startswith("/") for name in files.names()):
        names += ["/notes.txt", "/settings.json", "/plots/posterior.png"]
    for name in names:
        files.write(name, _TEXT)
    return dict.fromkeys(names, _TEXT)


def require_kept(harness: Harness, expected: Mapping[str, bytes], doing: str) -> None:
    """Fail unless these files are as they were."""
    found = harness.files.read_all()
    lost = [f"TARGET{name}" for name, data in expected.items() if found.get(name) != data]
    require(not lost, f"{doing} removed or changed {', '.join(lost)}")


@rule("correctness.open", "Change nothing in `open`, and for a reader create nothing at all.")
def opening(harness: Harness) -> None:
    """Opening changes nothing, and a reader creates nothing.

    Open a reader where nothing is, and a reader and a writer at a trace.
    """
    files = stored_files(harness)
    with harness.open_sink(writable=False) as reader:
        reader.manifest()
        require(not files.tops(), "a reader created a file or a folder at a missing target")
    with partly_written(harness) as model:
        model.commit(final=True)
    before = files.read_all()
    model.check()
    require(files.read_all() == before, "a reader changed the trace's files")
    with harness.open_sink(writable=True):
        model.check()
    model.check()


@rule(
    "correctness.foreign-target",
    "In `manifest`, raise TargetError if the target holds anything that is not a trace.",
    works_staged=True,
)
def foreign_target(harness: Harness) -> None:
    """A user's file or folder at the target gets `TargetError`, and stays as it is.

    Try to overwrite a user's file, and a user's folder.
    """
    harness.writer(samples.schema(1, 1)).finalize()
    if not (own_names := stored_files(harness).names()):
        raise NotChecked("the sink has no files at its target")
    is_folder = any(name.startswith("/") for name in own_names)
    for name in ("/notes.txt", ""):
        # In a bucket, an object and a prefix of one name are not in each other's way.
        if not (is_own_kind := is_folder == bool(name)) and harness.is_remote:
            continue
        harness.use_new_location()
        harness.files.write(name, _TEXT)
        what = "a folder of the user's" if name else "a text file"
        try:
            with harness.open_sink(writable=True) as sink:
                sink.manifest()
        except Exception as error:
            is_right = isinstance(error, tracekit.TargetError) or not is_own_kind
            require(is_right, f"{what} at the target raised {explain(error)}")
        else:
            raise RuleFailed(f"{what} at the target was taken for no trace, and would be cleared")
        require_kept(harness, {name: _TEXT}, "refusing it")


@rule("correctness.clear", "In `clear`, remove every array as well as the manifest.")
def clear(harness: Harness) -> None:
    """After `clear`, no old value comes back.

    Clear a trace as its own writer and as a new one, and declare the same arrays again.
    """
    with partly_written(harness) as model:
        model.call("clear")
        require(model.call("manifest") is None, "after `clear`, there is still a manifest")
        for is_new_writer in (False, True):
            old = model.values
            if is_new_writer:
                model.close()
                model.sink = harness.info.open(harness.target, True)
            model.create()
            require_forgotten(model, "posterior", old)
            model.append(0, 2)
            model.commit()
            model.check()


@rule("correctness.users-files", "Remove only what you know that you stored, by its exact name.")
def users_files(harness: Harness) -> None:
    """The user's files in and beside a trace outlast resuming and `clear`.

    Put the user's files in and beside a trace. Then resume it, drop a group, and clear it.
    """
    with partly_written(harness) as model:
        added = add_users_files(harness)
        model.reopen()
        model.add_group("log_likelihood")
        model.drop_group("log_likelihood")
        model.commit(final=True)
        require_kept(harness, added, "resuming")
        model.reopen()
        model.call("clear")
    require_kept(harness, added, "`clear`")


@rule("correctness.close", "In `close`, release the lock, and let a second call do nothing.")
def close(harness: Harness) -> None:
    """`close` frees the lock, and a second call does nothing.

    Close a writer twice, the second time while its successor is at work. Close readers twice.
    """
    with partly_written(harness) as model:
        first = model.sink
        model.reopen()
        first.close()
        model.append(0, 2)
        model.commit()
        model.check()
    for _ in range(2):  # Once there is a trace, and once there is none.
        with harness.open_sink(writable=False) as reader:
            reader.close()
        harness.use_new_location()


@rule("correctness.two-traces", "Keep all state in the sink itself, and take the location as text.")
def two_traces(harness: Harness) -> None:
    """Two traces that are open at once stay apart, whatever their names.

    Write two traces by turns. One has a name that a pattern or a URL would read otherwise.
    """
    odd = " [é]" if harness.is_remote else " [é] #1?%20"
    location = f"{harness.location.removesuffix(harness.suffix)}{odd}{harness.suffix}"
    with (
        harness.elsewhere(location) as other,
        partly_written(harness) as first,
        partly_written(other, seed=1) as second,
    ):
        for model in (first, second, first):
            model.append(1, 2)
            model.commit()
            first.check()
            second.check()
        is_in_place = harness.is_remote or other.files.tops() or not harness.files.tops()
        require(is_in_place, f"a trace with {odd!r} in its name was stored under another")
        first.call("clear")
        second.check()


@rule("correctness.credentials", "Store no option or location, and show `str(target)` in messages.")
def credentials(harness: Harness) -> None:
    """No secret among the storage options is stored, or shown in a refusal.

    Look for the secrets among the storage options in the stored files, and in a refusal.
    """
    if not harness.secrets():
        raise NotApplicable("neither the prefix nor the options hold credentials")
    if not (encoded := [secret.encode() for secret in harness.secrets() if len(secret) > 8]):
        raise NotChecked("the credentials are so short that they could turn up by chance")
    with partly_written(harness) as model:
        model.commit(final=True)
    files = stored_files(harness)
    for name, data in files.read_all().items():
        require(not any(secret in data for secret in encoded), f"TARGET{name} holds a credential")
        files.write(name, _TEXT)
    try:
        with contextlib.closing(ModelledSink(harness)) as model:
            model.sink.manifest()
    except Exception as error:
        if any(secret in str(error).encode() for secret in encoded):
            raise RuleFailed("the error for a foreign target holds a credential") from None
