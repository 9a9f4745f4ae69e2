"""Horovod's environment variables, as settings. The `RINGFUSE_` variable of a setting wins."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable
from typing import TypeVar

from .. import _native
from .._log import logger

T = TypeVar("T")

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def read_settings() -> dict[str, object]:
    given = {name for name in os.environ if name.startswith("HOROVOD_") and is_set(name)}
    given.discard("HOROVOD_DYNAMIC_PROCESS_SETS")

    def read(variable: str, parse: Callable[[str], T], expected: str) -> T | None:
        if variable not in given:
            return None
        given.remove(variable)
        text = os.environ[variable].strip()
        try:
            return parse(text)
        except (KeyError, ValueError):
            raise ValueError(f"{variable}={text!r}: expected {expected}") from None

    level = read("HOROVOD_LOG_LEVEL", lambda text: _LEVELS[text.lower()], ", ".join(_LEVELS))
    if level is not None:
        logger.setLevel(level)
    seconds = "a number of seconds, or 0 for never"
    timeline = read("HOROVOD_TIMELINE", str, "a path")
    settings: dict[str, object] = {
        "fusion_threshold": read("HOROVOD_FUSION_THRESHOLD", _native.parse_size, "a size in bytes"),
        "timeline": timeline if timeline and timeline.upper() != "DYNAMIC" else None,
        "stall_warning": read("HOROVOD_STALL_CHECK_TIME_SECONDS", _seconds, seconds),
        "stall_timeout": read("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", _seconds, seconds),
    }
    if given:
        logger.warning("ringfuse has no use for %s", ", ".join(sorted(given)))
    return {key: value for key, value in settings.items() if not is_set(f"RINGFUSE_{key.upper()}")}


def _seconds(text: str) -> float:
    seconds = float(text)
    if not seconds >= 0:
        raise ValueError(text)
    return seconds or math.inf
