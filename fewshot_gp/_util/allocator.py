"""Making the C library reuse the memory of large tensors."""

import ctypes
import platform

# The numbers of two parameters of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_KEPT_BYTES = 2**30


def reuse_freed_memory() -> None:
    """Make glibc keep up to 1 GiB of freed memory for reuse, for the rest of this process.

    By default it returns each large block to the system, which must clear every page again when the next tensor is
    made. On a CPU, that takes much of a training step of a small network. With another C library this does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    library = ctypes.CDLL(None)
    library.mallopt(_MMAP_MAX, 0)
    library.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
