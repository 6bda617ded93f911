"""Reading HDF5 through a file whose bytes another thread fetches, as fsspec's does."""

import gc
import io
import threading

import h5py

from tracekit.sinkkit import HeapCheckingFile


def test_garbage_of_h5py_does_not_block_the_thread_that_fetches():
    with h5py.File(content := io.BytesIO(), "w") as file:
        file["x"] = [1, 2]
    garbage, blocked = [h5py.h5p.create(h5py.h5p.FILE_ACCESS)], []
    garbage.append(garbage)
    held = [garbage]
    del garbage

    def fetch():
        held.clear()
        return [[] for _ in range(1_000_000 if len(blocked) == 0 else 0)]

    class Remote(io.BytesIO):
        def readinto(self, buffer):
            (thread := threading.Thread(target=fetch, daemon=True)).start()
            thread.join(20)
            blocked.append(thread.is_alive())
            return super().readinto(buffer)

    with h5py.File(HeapCheckingFile(Remote(content.getvalue())), "r") as file:
        assert file["x"][:].tolist() == [1, 2]
    assert not any(blocked)
    assert gc.isenabled()
