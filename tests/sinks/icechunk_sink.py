"""A sink over a local Icechunk repository that survives a power cut.

Icechunk never calls fsync, and it commits by renaming a file that it has not synced. So this has
Icechunk write the snapshot only, syncs the new files, and then moves the branch itself. That needs
version 1 of Icechunk's format, in which a branch is a small JSON file. In version 2, even writing a
snapshot replaces the one file without which the repository cannot be opened.
"""

import json
import os
import shutil
from pathlib import Path

import xarray as xr

import tracekit
from tracekit import sinkkit

# Its logging starts threads on import, so each of the suite's forks would have to import it anew.
os.environ["ICECHUNK_NO_LOGS"] = "1"
import icechunk


class IcechunkSink(sinkkit.ZarrStoreSink):
    transactional = True

    def open_store(self, writable):
        storage = icechunk.local_filesystem_storage(self.target.location)
        if not icechunk.Repository.exists(storage):
            if not writable:
                return None
            new = Path(f"{self.target.location}.tracekit.new")  # a kill may leave it half made
            shutil.rmtree(new, ignore_errors=True)
            self.create_repository(new)
            new.rename(self.target.location)
        repository = icechunk.Repository.open(storage)
        open_session = repository.writable_session if writable else repository.readonly_session
        return open_session("main").store

    def create_repository(self, path):
        icechunk.Repository.create(icechunk.local_filesystem_storage(str(path)))

    def flush(self, store):
        store.session.commit("tracekit", allow_empty=True)


def open_with_xarray(target):
    repository = icechunk.Repository.open(icechunk.local_filesystem_storage(target.location))
    store = repository.readonly_session("main").store
    return xr.open_datatree(store, engine="zarr", consolidated=False)


DATA_FOLDERS = ("chunks", "manifests", "snapshots", "transactions")
BRANCH = "refs/branch.main/ref.json"


class SyncedIcechunkSink(IcechunkSink):
    def open_store(self, writable):
        store = super().open_store(writable)
        if writable:
            self.root = Path(self.target.location)
            self.old_files = self.data_files()  # each is synced already, or no commit will use it
            sinkkit.fsync_path(self.root.parent)  # the repository may have just got its name
        return store

    def create_repository(self, path):
        icechunk.Repository.create(icechunk.local_filesystem_storage(str(path)), spec_version=1)
        for name in DATA_FOLDERS:
            (path / name).mkdir(exist_ok=True)
        for each in (*path.rglob("*"), path):
            sinkkit.fsync_path(each)

    def data_files(self):
        return {path for name in DATA_FOLDERS for path in (self.root / name).iterdir()}

    def flush(self, store):
        if not store.session.has_uncommitted_changes:
            return
        snapshot = store.session.flush("tracekit")  # unlike `commit`, this leaves the branch alone
        new_files = self.data_files() - self.old_files
        for path in (*new_files, *{path.parent for path in new_files}):
            sinkkit.fsync_path(path)
            tracekit.note_progress()
        partial = self.root / "tracekit.partial"
        partial.write_text(json.dumps({"snapshot": snapshot}))
        sinkkit.fsync_path(partial)
        partial.replace(self.root / BRANCH)
        sinkkit.fsync_path((self.root / BRANCH).parent)
        sinkkit.fsync_path(self.root)


INFO = tracekit.SinkInfo(
    name="icechunk",
    open=SyncedIcechunkSink,
    protocol_version=1,
    suffixes=(".icechunk",),
    plain_reader=open_with_xarray,
    detects_damage=True,
    finalize_copies=True,
)
