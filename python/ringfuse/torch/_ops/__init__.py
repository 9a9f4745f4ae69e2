"""Horovod's argument conventions, and the gradients of its collectives.

Each collective has a file, with one `start_` function behind its blocking and asynchronous forms.
"""
