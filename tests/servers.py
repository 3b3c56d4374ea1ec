"""Real services, SGLang workers and routers, all on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from urllib.request import Request, urlopen

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from batches import Batches
from helpers import PLUGIN, SMALL_MODEL, assert_same_distribution
from preloaded import preloaded
from qcfuse import QCFuse
from qcfuse.config import Settings
from qcfuse.engines.sglang.launch import Launched, free_port
from qcfuse.models.spec import ModelSpec
from qcfuse_eval.bench.local_service import local_service

KEYS = {"key-one": "one", "key-two": "two", "key-three": "three"}
ALWAYS_FUSE = {"QCFUSE_PLANNER": "off"}
"""A tiny model prefills sooner than it fuses, as the planner would soon find."""


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


def metric(url, name, key="key-one"):
    with urlopen(Request(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"})) as reply:
        text = reply.read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == f"qcfuse_{name}")


@dataclass
class Worker:
    url: str
    store: Path
    model: str
    batches: Batches

    def generate(self, tokens, count=4, **more):
        """An ordinary request to SGLang itself."""
        body = {"input_ids": tokens, "sampling_params": {"temperature": 0, "max_new_tokens": count}, **more}
        return httpx.post(f"{self.url}/generate", json=body, timeout=300).raise_for_status().json()

    def slots_in_use(self):
        (load,) = httpx.get(f"{self.url}/v1/loads").json()["loads"]
        return load["num_used_tokens"] + load["num_running_reqs"] + load["num_waiting_reqs"]


@contextmanager
def sglang_worker(store, *arguments, model=SMALL_MODEL, settings=None, **environment):
    batches = Batches(store.with_name(f"{store.name}-batches.jsonl"))
    arguments = [*map(str, arguments), *batches.arguments()]
    with mock.patch.dict(os.environ, environment), preloaded():
        os.environ.pop("TRITON_INTERPRET", None)
        spec = ModelSpec.find(str(model))
        launched = Launched(
            spec, store, settings or Settings(), torch.device("cpu"), torch.float32, arguments
        )
    try:
        yield Worker(launched.url, store, str(model), batches)
    finally:
        launched.stop()


@contextmanager
def router(*workers):
    url = f"http://127.0.0.1:{free_port()}"
    command = [
        sys.executable,
        "-m",
        "sglang_router.launch_router",
        "--worker-urls",
        *(w.url for w in workers),
    ]
    command += ["--host", "127.0.0.1", "--port", url.rpartition(":")[2], "--policy", "round_robin"]
    command += [
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        str(free_port()),
        "--log-level",
        "warn",
    ]

    def ready():
        with suppress(httpx.HTTPError):
            return sum(w["is_healthy"] for w in httpx.get(f"{url}/workers").json()["workers"]) == len(workers)

    with subprocess.Popen(command) as process:
        try:
            eventually(ready, 120)
            yield url
        finally:
            process.kill()


@contextmanager
def service_with_keys(folder, *arguments):
    (folder / "keys.json").write_text(json.dumps(KEYS))
    common = ["--store", folder / "store", "--api-keys", folder / "keys.json", "--device", "cpu"]
    common += ["--dtype", "float32", "--max-running", 4, "--max-queue", 4]
    with ExitStack() as stack:
        with (
            preloaded() if "--sglang-url" in arguments else nullcontext(),
            mock.patch.dict(os.environ, ALWAYS_FUSE),
        ):
            url = stack.enter_context(local_service([*common, *arguments]))
        yield url


@contextmanager
def connected(worker, folder, model=None):
    with QCFuse(model or worker.model, folder / "client", engine="sglang", sglang_url=worker.url) as rag:
        yield rag


def assert_agrees(answer, reference):
    assert (answer.stats.method_used, answer.stats.fallback_reason) == (reference.stats.method_used, None)
    assert answer.recomputed_positions == reference.recomputed_positions
    assert (answer.text, answer.finish_reason) == (reference.text, reference.finish_reason)
    assert_same_distribution(answer, reference, tolerance=5e-3)


@pytest.fixture(scope="session")
def worker(tiny, tmp_path_factory):
    """SGLang on the tiny Llama, with a user's selectors and no planner. It starts once in a run."""
    store = tmp_path_factory.mktemp("worker")
    with sglang_worker(store, model=tiny(), QCFUSE_PLUGINS=str(PLUGIN), **ALWAYS_FUSE) as started:
        yield started
