"""`scripts/gpu` on a machine that has only the packages that its header lists."""

import os
import subprocess
import sys

import pytest

from environments import bare_environment
from helpers import ROOT

pytestmark = pytest.mark.slow

LISTED = """torch triton transformers numpy scipy safetensors tokenizers huggingface-hub accelerate
sentence-transformers jinja2 httpx anyio typer rich xxhash prometheus-client psutil matplotlib pytest
pytest-xdist hypothesis"""


ABSENT = {"lmdb", "faiss", "fastapi", "sglang", "pydantic"}


def run_kit(out, **environment):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "TRITON"))
    }
    environment = {**inherited, "DEVICE": "cpu", "SHAPE": "tiny", **environment}
    return subprocess.run([ROOT / "scripts" / "gpu", out], env=environment, capture_output=True, text=True)


def test_it_passes_with_the_collected_wheels(tmp_path):
    site = bare_environment(bare := tmp_path / "bare", LISTED.split(), ABSENT)
    assert not ABSENT & {path.name for path in site.iterdir()}
    wheels, version = tmp_path / "wheels", "{}.{}".format(*sys.version_info)
    environment = {**os.environ, "PYTHON": sys.executable, "ARCH": os.uname().machine}
    subprocess.run([ROOT / "scripts" / "gpu-wheels", wheels, version], env=environment, check=True)
    assert sum(wheel.stat().st_size for wheel in wheels.iterdir()) < 40e6

    done = run_kit(tmp_path / "out", QCFUSE_VENV=str(bare), WHEELS=str(wheels))
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "out" / "check.txt").read_text().count("\nok ") >= 3
    assert all(
        "Median TTFT" in (tmp_path / "out" / f"{n}.txt").read_text() for n in ("disk", "cpu", "device")
    )
    assert done.stdout.splitlines()[2].startswith("Median TTFT")
    assert "operations" in (tmp_path / "out" / "host.txt").read_text()


def test_a_step_that_fails_does_not_stop_the_next(tmp_path):
    done = run_kit(tmp_path, QCFUSE_VENV=sys.prefix, STEPS="kernel load", KEYS="many")
    assert (done.returncode, "failed, or ran out of time: kernel." in done.stderr) == (1, True)
    assert "page-cache" in (tmp_path / "load.txt").read_text()
