"""Real services, SGLang workers and routers, all on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from urllib.request import Request, urlopen

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from batches import Batches
from helpers import PLUGIN, QUESTION, SMALL_MODEL, assert_same_distribution
from preloaded import preloaded
from qcfuse import QCFuse
from qcfuse.config import Settings
from qcfuse.engines.choice import EngineChoice
from qcfuse.engines.sglang.launch import free_port, launch
from qcfuse.models.spec import ModelSpec
from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.bench.servers import local_service

KEYS = {"key-one": "one", "key-two": "two", "key-three": "three", "key-metrics": None}
ENGINES = [
    "transformers",
    pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.xdist_group("worker")]),
]
ALWAYS_FUSE = {"QCFUSE_PLANNER": "off"}
"""A tiny model prefills sooner than it fuses, as the planner would soon find."""


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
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

    def log(self):
        return self.store.with_name(f"{self.store.name}.log").read_text()

    def slots_in_use(self):
        (load,) = httpx.get(f"{self.url}/v1/loads").json()["loads"]
        return load["num_used_tokens"] + load["num_running_reqs"] + load["num_waiting_reqs"]


@contextmanager
def sglang_worker(store, *arguments, model=SMALL_MODEL, settings=None, **environment):
    batches = Batches(store.with_name(f"{store.name}-batches.jsonl"))
    arguments = [*map(str, arguments), *batches.arguments()]
    (log := store.with_name(f"{store.name}.log")).touch()
    with ExitStack() as stack:
        stack.callback(lambda: print(log.read_text()[-20_000:], file=sys.stderr))
        with mock.patch.dict(os.environ, environment, SERVER_LOG=str(log)), preloaded():
            os.environ.pop("TRITON_INTERPRET", None)
            spec = ModelSpec.find(str(model))
            launched = launch(
                spec, store, settings or Settings(), torch.device("cpu"), torch.float32, arguments
            )
        stack.callback(launched.stop)
        yield Worker(launched.url, store, str(model), batches)


@contextmanager
def router(*workers, program=("sglang_router.launch_router",)):
    url = f"http://127.0.0.1:{free_port()}"
    command = [
        sys.executable,
        "-m",
        *program,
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
def serving(app):
    """The URL of `app`, served by a thread of this process."""
    from qcfuse.server.app import create_server  # The GPU tests load this file where there is no FastAPI.

    server = create_server(app)
    with socket.socket(proto=socket.IPPROTO_TCP) as listener, ThreadPoolExecutor(1) as thread:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # A stalled reader soon fills it.
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        thread.submit(server.run, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True


@dataclass
class Served:
    """A service in this process, which a test can look into. Its client has the key of tenant one."""

    service: object
    http: httpx.Client
    kv_store: Path

    def chat(self, tenant="one", **fields):
        body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1, **fields}
        return self.post("/v1/chat/completions", tenant, **body)

    def post(self, path, tenant="one", **body):
        return self.http.post(path, json=body, headers={"Authorization": f"Bearer key-{tenant}"})

    def total(self, name):
        return self.service.metrics.total(name)

    def connect(self, sent=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        connection.sendall(sent)
        return connection

    def send(self, path, body, tenant="one", withheld=0):
        """A connection that has sent a request, but for the last `withheld` bytes, and reads nothing."""
        text = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key-{tenant}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n"
        return self.connect((head + text[: len(text) - withheld]).encode())


@contextmanager
def served(
    model, store, worker=None, url=None, *, running=4, places=8, timeout_s=60, shared_store=None, **options
):
    """On `worker` if there is one, which is reached at `url` if that is given."""
    from qcfuse.server.app import create_app
    from qcfuse.server.middleware import count_tenants
    from qcfuse.server.service import Service, Workers

    folder, settings = StoreFolder(store), Settings(str(model), "float32", shared_store=shared_store)
    choice = EngineChoice("sglang", url or worker.url) if worker else EngineChoice()
    with mock.patch.dict(os.environ, ALWAYS_FUSE):
        service = Service.start(
            lambda: Runtime.open(folder, settings, choice, "cpu"),
            Workers(running, count_tenants(KEYS), in_process=choice.in_process),
            **options,
        )
    with (
        closing(service),
        serving(create_app(service, KEYS, places, True, timeout_s)) as address,
        httpx.Client(
            base_url=address,
            headers={"Authorization": "Bearer key-one"},
            timeout=120,
            limits=httpx.Limits(max_keepalive_connections=0),
        ) as http,
    ):
        yield Served(service, http, worker.store if worker else store)


@pytest.fixture(params=ENGINES)
def serve(request, tiny, store):
    """Starts a `Served` on each engine, with a new store."""
    worker = request.getfixturevalue("worker") if request.param == "sglang" else None
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(served(tiny(), store, worker, **options))


@contextmanager
def connected(worker, folder, model=None):
    with QCFuse(model or worker.model, folder / "client", engine="sglang", sglang_url=worker.url) as rag:
        yield rag


def distance(answer, reference):
    """Between the first tokens' log-probabilities, of which each must list all."""
    return sum(
        abs(value - reference.top_logprobs[0][token]) for token, value in answer.top_logprobs[0].items()
    )


def assert_agrees(answer, reference):
    assert (answer.stats.method_used, answer.stats.fallback_reason) == (reference.stats.method_used, None)
    assert answer.recomputed_positions == reference.recomputed_positions
    assert (answer.text, answer.finish_reason) == (reference.text, reference.finish_reason)
    assert_same_distribution(answer, reference, tolerance=5e-3)


@pytest.fixture(scope="session")
def worker(tiny, tmp_path_factory):
    """SGLang on the tiny Llama, with a user's selectors and no planner. It starts once in a run.

    It may write an earlier test's misses at any time, so look at its store through `kv_files_of`.
    """
    store = tmp_path_factory.mktemp("worker")
    with sglang_worker(store, model=tiny(), QCFUSE_PLUGINS=str(PLUGIN), **ALWAYS_FUSE) as started:
        yield started
