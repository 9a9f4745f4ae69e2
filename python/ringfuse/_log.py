"""The `ringfuse` logger, and the thread that passes the library's warnings to it."""

import atexit
import functools
import logging
import os
import threading

from . import _native

logger = logging.getLogger("ringfuse")


def warn(text: str) -> None:
    """If the program has not set up logging, the warning looks as it does in a Rust program."""
    logger.warning("%s", text if logger.hasHandlers() else f"ringfuse: warning: {text}")


@functools.cache
def forward_warnings() -> None:
    warnings, pid = _native.Warnings(), os.getpid()

    def forward() -> None:
        for text in iter(warnings.next, None):
            warn(text)

    def end() -> None:
        if os.getpid() == pid:
            warnings.end()
            thread.join()

    thread = threading.Thread(target=forward, name="ringfuse-warnings", daemon=True)
    thread.start()
    atexit.register(end)
