"""A worker that has SGLang, and only what the Dockerfile adds to it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from engines.sglang.test_sglang_server import FINDING, ask, teach
from environments import bare_environment
from finding.test_applications import TEXTS
from helpers import ROOT, requirements
from preloaded import quick_start
from qcfuse.engines.sglang.launch import free_port
from servers import ALWAYS_FUSE, Worker, eventually

pytestmark = pytest.mark.sglang

HEAVY = {"anydoc", "faiss", "matplotlib", "openpyxl", "pypdf", "sentence_transformers", "tantivy"}


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """The environment's Python."""
    folder = tmp_path_factory.mktemp("light")
    site = bare_environment(folder, ["sglang", *(own.name for own in requirements("worker"))])
    python = folder / "bin" / "python"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, ROOT], check=True)
    assert not HEAVY & {path.name for path in site.iterdir()}
    return python


def environment(**more):
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TRITON_INTERPRET")} | more


def test_it_fuses_on_sglangs_own_server(light, tiny, store, tmp_path):
    worker = Worker(f"http://127.0.0.1:{(port := free_port())}", store, str(tiny()), None)
    command = [light, "-m", "sglang.launch_server", "--model-path", tiny(), "--port", str(port)]
    variables = environment(QCFUSE_STORE=str(store), **FINDING, **ALWAYS_FUSE, **quick_start())
    variables |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    server = subprocess.Popen(command, cwd=tmp_path, env=variables, start_new_session=True)

    def is_ready():
        assert server.poll() is None, "SGLang has ended"
        with suppress(httpx.HTTPError):
            return httpx.get(f"{worker.url}/ready").is_success

    try:
        eventually(is_ready, 600)
        teach(worker, TEXTS[:4])
        assert ask(worker, TEXTS[1:4])["cached_tokens"] > 300
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_command_that_needs_more_names_the_missing_library(light, tiny, docs, store):
    command = [light, "-m", "qcfuse", "index", docs, "--model", tiny(), "--store", store]
    done = subprocess.run(command, cwd=docs, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2
    assert re.fullmatch(
        r"Error: No module named '\w+'\. Run `pip install \.` .*", done.stderr.splitlines()[-1]
    )
