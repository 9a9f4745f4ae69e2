"""Training that outlives a lost rank and takes in new ones."""

from ._run import run
from ._sampler import ElasticSampler
from ._state import ObjectState, TorchState

__all__ = ["ElasticSampler", "ObjectState", "TorchState", "run"]
