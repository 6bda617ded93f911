"""A sound sink whose module starts a thread, as Icechunk's does. A fork lacks that thread."""

import dataclasses
import threading

from blind_sinks import SOUND, Sound

THREAD = threading.Thread(target=threading.Event().wait, daemon=True)
THREAD.start()


class NeedsItsThread(Sound):
    def manifest(self):
        assert THREAD.is_alive(), "the backend's thread is gone"
        return super().manifest()


INFO = dataclasses.replace(SOUND, open=NeedsItsThread)
