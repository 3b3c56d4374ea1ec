"""What has been offered to users, and so must stay. Additions pass; add them here once they are released."""

import dataclasses
import inspect
import os
import tomllib
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
import typer
from fastapi.testclient import TestClient

import qcfuse
from helpers import QUESTION, ROOT, A
from qcfuse.cli import app

NAMES = """
    Answer Context DocumentError EngineError IndexReport ModelError Passage QCFuse QCFuseError QueryAttention
    RequestError Selector Source Stats StoreError Stream
"""

BASES = {
    "DocumentError": "QCFuseError",
    "EngineError": "QCFuseError",
    "ModelError": "QCFuseError",
    "RequestError": "QCFuseError ValueError",
    "StoreError": "QCFuseError",
    "QCFuseError": "Exception",
    "QueryAttention": "Selector",
    "Source": "Passage",
}

# Those before the star can be given by position, and one with a question mark can be left out.
PARAMETERS = {
    "QCFuse": """
        model? store? engine? device? dtype? kv_dtype? disk_budget? memory_budget? *
        cpu_budget? device_budget? prefix_budget? eviction? embedder? sglang_url? sglang_args?
    """,
    "QCFuse.add": "self paths * tenant? precompute? progress?",
    "QCFuse.remove": "self paths * tenant?",
    "QCFuse.precompute": "self passages * tenant? method? progress?",
    "QCFuse.forget": "self passages * tenant?",
    "QCFuse.ask": "self question",
    "QCFuse.stream": "self question",
    "QCFuse.close": "self",
    "Stream.close": "self",
    "Context.attention": "self layers",
    "Context.drift": "self layer",
    "Selector.score": "self context",
    "QueryAttention": """
        * name? encoding? anchor_rule? anchor_share? critical_layers? sink_share? quote_boost?
    """,
    "QueryAttention.score": "self context",
    "Passage": "text title? id? metadata?",
    "Source": "text title? id? metadata? path? score?",
    "IndexReport": "* added? changed? unchanged? removed? chunks? encoded? skipped?",
}

ASK_OPTIONS = {
    "passages": [A],
    "query": "ferry",
    "top_k": 2,
    "method": "qcfuse",
    "ratio": 0.5,
    "system": "Be brief.",
    "max_tokens": 2,
    "temperature": 0.5,
    "top_logprobs": 1,
    "chat_template_kwargs": {"enable_thinking": False},
    "on_miss": "inline",
    "tenant": "crew",
    "kv_budget": 1000,
}

FIELDS = {
    "Answer": """
        text reasoning finish_reason token_ids prompt_token_ids top_logprobs sources recomputed_positions
        stats
    """,
    "Stats": """
        prompt_tokens context_tokens recomputed_tokens reused_tokens cached_prefix_tokens chunk_hits
        chunk_misses tier_hits method_used fallback_reason ttft_ms decode_tokens_per_s phases_ms
    """,
    "IndexReport": "added changed unchanged removed chunks encoded skipped",
    "Passage": "text title id metadata",
    "Source": "text title id metadata path score",
    "QueryAttention": "name encoding anchor_rule anchor_share critical_layers sink_share quote_boost",
}

ATTRIBUTES = {
    "Context": "tokens positions offsets layers",
    "QCFuse": "__enter__ __exit__",
    "Selector": "name encoding anchor_rule anchor_share",
    "Stream": "answer __iter__ __next__",
}

METHODS = "qcfuse qcfuse-paper qclast qcall prophetkv fusionrag cacheblend epic random reuse full"

# A word in capitals is an argument.
COMMANDS = {
    "index": """
        PATHS --store --model --embedder --engine --device --dtype --kv-dtype --disk-budget --memory-budget
        --tenant --no-precompute --json
    """,
    "precompute": """
        FILE --store --model --method --plugin --engine --device --dtype --kv-dtype --disk-budget --tenant
        --json
    """,
    "ask": """
        QUESTION --store --docs --method --ratio --plugin --top-k --max-tokens --system --kv-budget --model
        --engine --device --dtype --kv-dtype --tenant --json
    """,
    "serve": """
        SGLANG_ARGS --store --model --engine --sglang-url --host --port --api-keys --max-running --max-queue
        --plugin --device --dtype --kv-dtype --disk-budget --memory-budget --cpu-budget --device-budget
        --prefix-budget --eviction
    """,
    "demo": "--store --port --model --plugin --device --dtype --no-browser",
    "eval": """
        DATA --model --methods --ratios --limit --out --plugin --context-tokens --chunk-tokens --tier
        --max-tokens --system --seed --store --engine --device --dtype --kv-dtype --json
    """,
    "calibrate": """
        --store --data --limit --ratios --metric --tolerance --system --model --device --dtype --json
    """,
    "plan": """
        --model --tokens --question-tokens --corpus-tokens --chunk-tokens --memory --ratios --tflops
        --read-rate --copy-rate --store --device --dtype --kv-dtype --json
    """,
    "store info": "--store --json",
    "store remove": "NAMES --store --tenant --json",
    "store verify": "--store --repair --json",
    "store gc": "--store --passages --json",
    "bench ttft": """
        --data --limit --repeats --model --shape --layers --method --ratio --context-tokens --cold --tier
        --read-rate --memory --plot --trace --plugin --engine --device --dtype --kv-dtype --store --json
    """,
    "bench kernel": "--keys --ratio --heads --kv-heads --head-size --peers --device --dtype --json",
    "bench scale": "--chunks --largest --limit --embedder --json",
    "bench cache": "TRACE --policies --capacity --block-tokens --sessions --seed --plot --json",
    "bench decode": """
        --data --limit --kv-budgets --max-tokens --stock --no-stock --model --method --device --dtype
        --store --json
    """,
    "bench index": "--size --model --embedder --json",
    "bench prefix": "--lengths --repeats --model --ratio --engine --device --dtype --json",
    "bench serve": """
        --data --limit --clients --hits --turns --max-tokens --method --ratio --plugin --url --model
        --engine --device --dtype --json
    """,
}

SERVICE_ROUTES = [
    "GET /health",
    "GET /metrics",
    "GET /v1/models",
    "POST /v1/chat/completions",
    "POST /v1/documents",
    "GET /v1/documents",
    "DELETE /v1/documents/fleet/tern",
    "POST /v1/precompute",
    "POST /v1/forget",
]
DEMO_ROUTES = ["GET /"]

# The group that other packages fill, `qcfuse.methods`, is tried in test_selectors.py.
ENTRY_POINTS = {
    "console_scripts": "qcfuse",
    "sglang.srt.plugins": "qcfuse",
    "sglang.srt.platforms": "qcfuse-cpu",
}
SCRIPTS = "gpu paper qcfuse setup test"


def public(name):
    return resolve_name(f"qcfuse:{name}")


def test_every_name_is_exported():
    assert set(NAMES.split()) <= set(qcfuse.__all__)
    assert all(inspect.isclass(public(name)) for name in NAMES.split())


@pytest.mark.parametrize("name", BASES)
def test_a_class_keeps_its_bases(name):
    assert set(BASES[name].split()) <= {base.__name__ for base in public(name).__mro__}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_call_binds_as_it_did(name):
    signature, words = inspect.signature(public(name)), PARAMETERS[name].split()
    by_position = PARAMETERS[name].partition("*")[0].replace("?", "").split()
    assert list(signature.bind(*by_position).arguments.items()) == [(word, word) for word in by_position]
    signature.bind(**{word: None for word in words if word.isidentifier()})
    assert {word.rstrip("?") for word in words if word != "*"} <= signature.parameters.keys()


def test_ask_and_stream_take_every_option(rag):
    stream = rag.stream(QUESTION, **ASK_OPTIONS)
    list(stream)
    for answer in (stream.answer, rag.ask(QUESTION, **ASK_OPTIONS)):
        assert [source.text for source in answer.sources] == [A]


@pytest.mark.parametrize("name", FIELDS)
def test_a_record_keeps_its_fields(name):
    assert set(FIELDS[name].split()) <= {field.name for field in dataclasses.fields(public(name))}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_class_keeps_its_attributes(name):
    assert set(ATTRIBUTES[name].split()) <= {*dir(public(name)), *inspect.get_annotations(public(name))}


def test_every_method_keeps_its_name(rag):
    for method in METHODS.split():
        assert rag.ask(QUESTION, passages=[A], method=method, max_tokens=1).stats.method_used == method


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_arguments_and_flags(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.get_command(None, word)
    words = COMMANDS[name].split()
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert {word for word in words if word.startswith("--")} <= flags
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    assert len(arguments) >= sum(word.isupper() for word in words)


@pytest.mark.parametrize(
    ("command", "routes"), [("serve", SERVICE_ROUTES), ("demo", SERVICE_ROUTES + DEMO_ROUTES)]
)
def test_every_route_answers(cli, rag, docs, store, monkeypatch, command, routes):
    rag.add(docs)
    statuses = {}

    def visit(server, *_, **__):
        """Stands where the command would serve until it is stopped."""
        with TestClient(server.config.app, base_url="http://127.0.0.1") as http:
            http.post("/v1/documents", json={"documents": [{"id": "fleet/tern", "text": A}]})
            for route in routes:
                statuses[route] = http.request(*route.split()).status_code

    monkeypatch.setattr("uvicorn.Server.run", visit)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("uvicorn.Config.configure_logging", lambda _: None)  # It closes every log handler.
    flags = ["--no-browser"] if command == "demo" else []
    assert cli(command, "--store", store, "--port", 0, "--device", "cpu", *flags)[0] == 0
    # A POST is refused here for its lack of a body, where an unknown one would get 404 or 405.
    assert statuses == {route: 400 if route.startswith("POST") else 200 for route in routes}


@pytest.mark.parametrize("group", ENTRY_POINTS)
def test_an_entry_point_loads(group):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    assert callable(resolve_name(groups[group][ENTRY_POINTS[group]]))


def test_the_scripts_and_the_runnable_module_are_there():
    assert all(os.access(ROOT / "scripts" / name, os.X_OK) for name in SCRIPTS.split())
    assert find_spec("qcfuse.__main__")
