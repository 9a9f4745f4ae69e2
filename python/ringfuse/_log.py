"""The `ringfuse` logger, and the thread that passes the library's warnings to it."""

import atexit
import functools
import logging
import os
import threading

from . import _native

logger = logging.getLogger("ringfuse")


@functools.cache
def forward_warnings() -> None:
    warnings, pid = _native.Warnings(), os.getpid()

    def forward() -> None:
        for text in iter(warnings.next, None):
            logger.warning("%s", text)

    def end() -> None:
        if os.getpid() == pid:
            warnings.end()
            thread.join()

    thread = threading.Thread(target=forward, name="ringfuse-warnings", daemon=True)
    thread.start()
    atexit.register(end)
