"""Collective communication for data-parallel training. PyTorch users import `ringfuse.torch`."""

from ._native import VERSION as _VERSION

__version__: str = _VERSION
