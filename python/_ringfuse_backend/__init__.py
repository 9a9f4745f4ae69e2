"""Tells torch.distributed that there is a backend called "ringfuse".

PyTorch calls `register` in every `import torch`. So this is a package of its own, which imports
nothing of ringfuse until a process group is made, and which a script called ringfuse.py cannot
hide.
"""

import sys


def register() -> None:
    # An exception here would make `import torch` fail, even in a program that has no use for
    # ringfuse.
    try:
        backends = sys.modules["torch.distributed"].Backend
        if "ringfuse" not in backends.backend_list:
            backends.register_backend("ringfuse", _create, True, ["cpu", "cuda"])
            if not _has_python_backends():
                backends._plugins = _Plugins(backends._plugins)
    except Exception:
        pass


def _has_python_backends() -> bool:
    return hasattr(sys.modules["torch.distributed"], "BackendBase")


class _Plugins(dict[str, object]):
    """PyTorch's table of backends, in which ours can be looked up but is not listed.

    In older releases, if that table lists any backend, a group made with "cpu:gloo" gets no
    default backend.
    """

    def keys(self) -> list[str]:  # type: ignore[override]
        return [name for name in self if name != "RINGFUSE"]


def _create(options: object, _: object) -> object:
    if _has_python_backends():
        from ringfuse.torch._c10d import backend

        return backend.create(options)
    from ringfuse.torch._c10d import process_group

    return process_group.create(options)
