"""The temporary file through which draws pass, so that each chunk is read only once."""

import contextlib
import io
import shutil
import tempfile

_SHARE_OF_DISK = 4  # The file takes at most this fraction of the free disk space.


def open_scratch(stack: contextlib.ExitStack) -> tuple[io.BufferedRandom | None, int]:
    """Return a temporary file and how large it may grow. Without one, chunks are read again."""
    try:
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        free = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return None, 0
    return file, free // _SHARE_OF_DISK
