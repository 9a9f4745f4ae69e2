"""Turns Horovod's environment variables into settings.

If the `RINGFUSE_` variable of a setting is set too, that variable is used instead.
"""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .._log import logger, warn
from .._native import Settings, parse_size
from .._startup import is_set

T = TypeVar("T")

# Launchers set or read these, and `process_sets` has taken the place of the last one.
_NOT_SETTINGS = re.compile(
    "HOROVOD_(HOSTNAME|(LOCAL_|CROSS_)?(RANK|SIZE)|GLOO_(RENDEZVOUS_.*|IFACE)|CONTROLLER"
    "|CPU_OPERATIONS|(START|ELASTIC)_TIMEOUT|DYNAMIC_PROCESS_SETS)"
)

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}


def read_settings() -> Settings:
    unread = {name for name in os.environ if name.startswith("HOROVOD_") and is_set(name)}
    unread = {name for name in unread if not _NOT_SETTINGS.fullmatch(name)}

    def read(variable: str, parse: Callable[[str], T], expected: str) -> T | None:
        if variable not in unread:
            return None
        unread.remove(variable)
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
    fusion_threshold = read("HOROVOD_FUSION_THRESHOLD", parse_size, "a size in bytes")
    stall_warning = read("HOROVOD_STALL_CHECK_TIME_SECONDS", _seconds, seconds)
    stall_timeout = read("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", _seconds, seconds)
    if unread:
        warn(f"ringfuse has no use for {', '.join(sorted(unread))}")

    settings = Settings()
    if timeline and timeline.upper() != "DYNAMIC" and not is_set("RINGFUSE_TIMELINE"):
        settings.timeline = Path(timeline)
    if not is_set("RINGFUSE_FUSION_THRESHOLD"):
        settings.fusion_threshold = fusion_threshold
    if not is_set("RINGFUSE_STALL_WARNING"):
        settings.stall_warning = stall_warning
    if not is_set("RINGFUSE_STALL_TIMEOUT"):
        settings.stall_timeout = stall_timeout
    return settings


def _seconds(text: str) -> float:
    seconds = float(text)
    if not seconds >= 0:
        raise ValueError(text)
    return seconds or math.inf
