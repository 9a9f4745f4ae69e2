"""Horovod's questions about backends. CPU tensors travel through shared memory and TCP."""

import ctypes
import os


def nccl_built() -> int:
    """The version code of the NCCL that would be loaded, such as 22703, or 0 if there is none."""
    try:
        nccl = ctypes.CDLL(os.environ.get("RINGFUSE_NCCL_LIBRARY") or "libnccl.so.2")
    except OSError:
        return 0
    version = ctypes.c_int()
    nccl.ncclGetVersion(ctypes.byref(version))
    return version.value


def cuda_built() -> bool:
    """True: the package loads the driver when it is first given a CUDA tensor."""
    return True


def _unavailable() -> bool:
    """False: the package has no such backend. mpirun can start a job, but MPI carries no data."""
    return False


mpi_built = mpi_enabled = mpi_threads_supported = _unavailable
gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _unavailable
