"""The C++ backend for CPUs. It compiles `native.cpp` for this processor once, into the user's cache."""

import ctypes
import logging
import os
import shlex
import subprocess
from ctypes import CDLL, Structure, byref, c_float, c_int64, c_void_p
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse_kernels.layout import Placement, RowLayout, Shift
from qcfuse_kernels.quantise import unpack

log = logging.getLogger(__name__)


_SOURCE = Path(__file__).with_name("native.cpp")
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-fopenmp", "-fPIC")
_STEP, _LARGEST_HEAD = 4, 512


def _build() -> Path:
    command = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS]

    def run(*arguments: str | Path) -> bytes:
        return subprocess.run([*command, *arguments], capture_output=True, check=True).stdout

    # The predefined macros identify the compiler and the instruction set, so machines can share a cache.
    identity = run("-dM", "-E", "-xc++", os.devnull) + shlex.join(command).encode() + _SOURCE.read_bytes()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qcfuse"
    built = folder / f"kernels-{sha256(identity).hexdigest()[:32]}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:
            run("-shared", _SOURCE, "-o", draft := Path(scratch) / built.name)
            draft.replace(built)
    return built


@cache
def library() -> ctypes.CDLL | None:
    """The compiled library, or None if it is turned off or, after a warning, if it cannot be built."""
    if os.environ.get("QCFUSE_CPU_KERNELS") == "off":
        return None
    try:
        loaded = ctypes.CDLL(str(_build()))
    except (OSError, RuntimeError, ValueError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode(errors="replace").strip()[-300:] or error
        log.warning(
            "The CPU kernels could not be built, so PyTorch's slower operations are used: %s. "
            "They need g++, or a compiler with OpenMP in $CXX, and a writable $XDG_CACHE_HOME or ~/.cache.",
            cause,
        )
        return None
    for function in (loaded.attend, loaded.place, loaded.has_bfloat):
        function.restype = ctypes.c_bool
    return loaded


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


# Each structure mirrors one in `native.cpp`, with the same fields in the same order.
class _View(Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int64, "rows heads size row_stride head_stride is_bfloat")]


class _Attention(Structure):
    _fields_ = (
        _fields(_View, "queries keys values result")
        + _fields(c_void_p, "positions slots sinks")
        + _fields(c_int64, "window")
        + _fields(c_float, "scale cap")
    )


class _Placing(Structure):
    _fields_ = (
        _fields(_View, "stored pool")
        + _fields(c_void_p, "slots features map cos sin")
        + _fields(c_int64, "depth angle_heads pairs start interleaved")
    )


def _view(tensor: Tensor) -> _View:
    return _View(tensor.data_ptr(), *tensor.shape, *tensor.stride()[:2], tensor.dtype == torch.bfloat16)


def _contiguous_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _in_words(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """View each row as 32-bit words, each of one float32 or two bfloat16s."""
    return pad(matrix.to(dtype), (0, -matrix.shape[1] % (4 // dtype.itemsize))).contiguous().view(torch.int32)


def _in_runs(by_feature: Tensor, dtype: torch.dtype) -> Tensor:
    """[runs, words, numbers in a run]: a `Shift` matrix, tiled as the kernel's product reads it."""
    width, words = cast(CDLL, library()).width(), _in_words(by_feature.flatten(1).T, dtype)
    return pad(words, (0, 0, 0, -len(words) % width)).unflatten(0, (-1, width)).mT.contiguous()


def _call(function: str, work: Structure) -> None:
    if not getattr(library(), function)(byref(work), torch.get_num_threads()):
        raise IndexError("a slot is not in the pool")


def native_supports(half: Tensor) -> bool:
    """Whether the C++ kernels support a pool with these keys or values."""
    fits = half.shape[2] % _STEP == 0 and half.shape[2] <= _LARGEST_HEAD and half.stride(2) == 1
    if not half.is_cpu or not fits or (built := library()) is None:
        return False
    return half.dtype == torch.float32 or (half.dtype == torch.bfloat16 and built.has_bfloat())


def native_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: RowLayout,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """See `sparse_attention`."""
    rows, heads, size = queries.shape
    alike = queries.dtype == keys.dtype == values.dtype and keys.shape == values.shape
    if not alike or (rows, heads % keys.shape[1], size) != (len(layout.positions), 0, keys.shape[2]):
        raise ValueError("the queries, keys and values do not fit one another")
    queries, values = _contiguous_heads(queries), _contiguous_heads(values)
    result = queries.new_empty(queries.shape)
    sinks = None if sinks is None else sinks.float().view(heads).contiguous()
    for request, table in enumerate(layout.slots):
        for block in layout.blocks(request, rows or 1):
            positions, slots = layout.positions[block].long(), table.long().contiguous()
            views = map(_view, (queries[block], keys, values, result[block]))
            pointers = positions.data_ptr(), slots.data_ptr(), None if sinks is None else sinks.data_ptr()
            _call("attend", _Attention(*views, *pointers, window or 0, scale, cap or 0))
    return result


def native_place(
    stored: tuple[Tensor, Tensor],
    pool: tuple[Tensor, Tensor],
    placement: Placement,
    shift: Shift | None = None,
    quant_scales: Tensor | None = None,
) -> None:
    """`place` for one piece of one layer. Values are placed like keys that have no pairs to rotate."""
    slots, (tokens, angle_heads, pairs) = placement.slots.long().contiguous(), placement.cos.shape
    features = _in_words(shift.features, pool[0].dtype) if shift else torch.empty(tokens, 0)
    for side, target in enumerate(pool):
        half = unpack(stored[side], target.shape[2], None if quant_scales is None else quant_scales[side])
        half = _contiguous_heads(half if half.dtype == target.dtype else half.float())
        if not half.shape == (len(slots), *target.shape[1:]) or not len(slots) == len(features) == tokens:
            raise ValueError("the stored KV, its placement and the pool do not fit one another")
        by_feature = (
            _in_runs(shift[1 + side].view(shift.features.shape[1], *half.shape[1:]), target.dtype)
            if shift
            else features
        )
        pointers = (
            tensor.data_ptr() for tensor in (slots, features, by_feature, placement.cos, placement.sin)
        )
        sizes = features.shape[1], angle_heads, 0 if side else pairs, *placement.pairing
        _call("place", _Placing(_view(half), _view(target), *pointers, *sizes))
