"""Collective communication for data-parallel training. PyTorch users import `ringfuse.torch`."""

from ._native import VERSION as _VERSION
from ._run import run

__all__ = ["run"]
__version__: str = _VERSION
