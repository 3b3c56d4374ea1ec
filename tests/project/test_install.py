"""What a new user does first."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT

STAMP = Path(sys.prefix, ".qcfuse-stamp")


def first_commands():
    block = re.search(r"```\w*\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    return [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]


def test_ci_runs_the_readmes_test_command():
    _, (test,) = first_commands()
    assert f"\n{test} --all\n" in (ROOT / ".ci" / "run").read_text()


@pytest.mark.slow
@pytest.mark.skipif(
    not (STAMP.exists() and STAMP.read_text().startswith(f"{ROOT} ")),
    reason="needs the environment that scripts/setup made for this checkout",
)
def test_the_readmes_first_command_answers(store):
    ask, _ = first_commands()
    env = {**os.environ, "QCFUSE_VENV": sys.prefix}
    output = subprocess.check_output([*ask, "--store", store], cwd=ROOT, env=env, text=True, timeout=900)
    answer, sources = output.split("Sources")
    assert "QCFUSE_PLANNER=off" in answer
    assert "tuning.md" in sources


def test_one_wheel_holds_all_four_packages_and_the_sample_corpus(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
    packages = {name.split("/")[0] for name in names if "dist-info" not in name}
    assert packages == {"qcfuse", "qcfuse_kernels", "qcfuse_eval", "qcfuse_demo"}
    assert sum(name.startswith("qcfuse_demo/corpus/") for name in names) == 30


def test_nothing_shadows_the_kernels_package_that_transformers_imports():
    assert not (ROOT / "kernels" / "__init__.py").exists()
