"""This machine's CPU and its memory."""

import ctypes
import platform

import torch


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them it is several times slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()  # noqa: SLF001


def release_freed_memory() -> None:
    """Give the system back the freed memory that glibc would keep for later."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
