"""What a new user does first."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import ROOT, requirements

STAMP = Path(sys.prefix, ".qcfuse-stamp")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = {own.name: own for own in map(Requirement, PROJECT["dependencies"])}


def first_commands():
    block = re.search(r"```\w*\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    return [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]


def test_ci_runs_the_readmes_test_command():
    _, (test,) = first_commands()
    assert f"\n{test}\n{test} --slow\n" in (ROOT / ".ci" / "run").read_text()


def locked(lock, name):
    """A package may have a version for each release of Python."""
    pins = [pin for pin in requirements(lock) if canonicalize_name(pin.name) == canonicalize_name(name)]
    return [own.version for pin in pins for own in pin.specifier]


@pytest.mark.parametrize(("lock", "extras"), [("lock", ["dev"]), ("lock-sglang-cpu", ["dev", "sglang"])])
def test_a_lock_pins_all_that_the_project_asks_for_and_names_no_index(lock, extras):
    more = [Requirement(line) for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    for wanted in (*DEPENDENCIES.values(), *more):
        versions = locked(lock, wanted.name)
        assert versions and all(own in wanted.specifier for own in versions), f"{wanted}: run scripts/lock"
    assert all(str(pin.specifier).startswith("==") for pin in requirements(lock))
    assert "://" not in (ROOT / "requirements" / f"{lock}.txt").read_text()


def test_a_worker_asks_for_the_projects_own_ranges():
    assert set(requirements("worker")) < set(DEPENDENCIES.values())


@pytest.mark.slow
@pytest.mark.parametrize("release", ["the oldest admitted", "SGLang's"])
def test_hybrids_work_on_other_releases_of_transformers(release, tmp_path):
    (version,) = (
        locked("lock-sglang-cpu", "transformers")
        if release == "SGLang's"
        else [own.version for own in DEPENDENCIES["transformers"].specifier if own.operator == ">="]
    )
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", "--target", tmp_path]
    subprocess.run([sys.executable, *install, f"transformers=={version}"], check=True)
    files = [f"tests/models/test_{name}.py" for name in ("designs", "hybrids")]
    code = "import pytest, transformers; print(transformers.__version__); exit(pytest.main())"
    command = [sys.executable, "-c", code, "-q", *files, "-k", "hybrids or qwen3.5 or granite-h or nemotron"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    # This environment's huggingface_hub names a plugin of pytest that an older one lacks.
    environment |= {
        "PYTHONPATH": str(tmp_path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "xdist.plugin",
    }
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith(version)) == (0, True), done.stdout + done.stderr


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
