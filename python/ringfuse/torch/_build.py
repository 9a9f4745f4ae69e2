"""What this package can use. Host data travels through ringfuse's own shared memory and TCP."""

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
    """True: the driver is loaded when the first CUDA tensor comes."""
    return True


def mpi_built() -> bool:
    """False: mpirun can start the job, but MPI carries none of its data."""
    return False


def mpi_enabled() -> bool:
    return False


def mpi_threads_supported() -> bool:
    return False


def gloo_built() -> bool:
    return False


def gloo_enabled() -> bool:
    return False


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def rocm_built() -> bool:
    return False
