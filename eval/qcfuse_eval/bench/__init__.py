"""The benchmarks behind `qcfuse bench`."""

from tempfile import TemporaryDirectory


def scratch_folder() -> TemporaryDirectory[str]:
    """Not in the system's temporary folder, which is often in memory."""
    return TemporaryDirectory(prefix=".qcfuse-bench-", dir=".")
