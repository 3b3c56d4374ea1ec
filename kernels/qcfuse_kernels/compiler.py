"""Building `native.cpp` for this processor, once, into the user's cache."""

import ctypes
import logging
import os
import shlex
import subprocess
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("native.cpp")
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-fopenmp", "-fPIC")


def _build() -> Path:
    command = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS]

    def run(*arguments: str | Path) -> bytes:
        return subprocess.run([*command, *arguments], capture_output=True, check=True).stdout

    # The macros name the compiler and the processor's instructions, so machines may share a home folder.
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
    """None, after a warning, if it cannot be built or loaded."""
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
