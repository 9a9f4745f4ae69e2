"""The part of Horovod's interface that has nothing to do with tensors, and imports no framework."""
