"""Shadow mode, the canary and opting out, on the service and on SGLang's own server."""

import json
import logging
import random
import re
import time
import uuid

import httpx
import pytest

from finding.test_finding import TEXTS, numbered, user
from helpers import QUESTION, ROOT, A, B, C
from qcfuse import QCFuse
from qcfuse.monitoring.rollout import read_share, set_share
from qcfuse.store.folder import StoreFolder
from servers import ALWAYS_FUSE, eventually, metric, sglang_worker

EXACT = {"X-QCFuse": "exact"}


def method_of(reply):
    return reply.raise_for_status().json()["qcfuse"]["stats"]["method_used"]


@pytest.fixture
def summary(cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-metrics")
    return lambda url, *options: cli("rollout", "--url", url, *options)[1]


@pytest.mark.parametrize("context", ["retrieve", "find"])
def test_under_shadow_every_answer_is_exact_and_the_gain_is_reported(serve, summary, caplog, context):
    served, salt = serve(shadow=1), uuid.uuid4().hex
    served.service.workers._audits._quiet_s = 0
    served.post("/v1/precompute", documents=TEXTS[:4], cache_salt=salt).raise_for_status()
    with caplog.at_level(logging.DEBUG, "qcfuse"):
        for turn in range(3):
            passages = TEXTS[turn:4] + TEXTS[:turn]
            asked = (
                {"messages": numbered(passages, QUESTION)} if context == "find" else {"documents": passages}
            )
            ours = served.chat(**asked, context=context, cache_salt=salt, max_tokens=4, ratio=0.1)
            full = served.chat(**asked, context=context, cache_salt="other", max_tokens=4, method="full")
            assert (method_of(ours), ours.json()["choices"]) == ("full", full.json()["choices"])
        eventually(lambda: served.total("audit_divergence_count") == 3)
    found = summary(url := str(served.http.base_url), "--json")
    assert (found["shadowed"], found["audited"], found["sides"]["fused"]["requests"]) == (3, 3, 0)
    assert (0.5 < found["reused_share"] < 0.9, found["speedup"] > 0, found["divergence"] > 0) == (True,) * 3
    assert "Of 3 shadowed requests, fusion would have reused" in summary(url)
    assert TEXTS[0][:30] not in caplog.text


def test_under_shadow_the_cache_learns_from_traffic(serve):
    served, salt = serve(shadow=1), uuid.uuid4().hex
    served.service.workers._audits._quiet_s = 0

    def reused():
        order = draw.sample(TEXTS[:8], 5)
        served.chat(messages=numbered(order, f"Notice {draw.random()}?"), context="find", cache_salt=salt)
        time.sleep(0.4)  # Passages are encoded while the engine is idle.
        return served.total("shadow_reused_tokens_total")

    draw = random.Random(0)
    assert eventually(reused) > 0


def test_the_share_changes_without_a_restart_and_a_conversation_keeps_its_side(serve, cli, store):
    served = serve()

    def fused(*later):
        # A new first passage each time, or SGLang's radix cache would hold them all exactly.
        chats = ([user(f"{QUESTION} {number}"), *later] for number in range(24))
        replies = (
            served.chat(messages=own, documents=[uuid.uuid4().hex, A, B], on_miss="inline") for own in chats
        )
        return {number for number, reply in enumerate(replies) if method_of(reply) == "qcfuse"}

    sides = {}
    for share in (0, 0.3, 0.7, 1):
        assert cli("rollout", share, "--store", store, "--json")[1] == {"share": share}
        sides[share] = fused()
    assert set() == sides[0] < sides[0.3] < sides[0.7] < sides[1] == set(range(24))
    cli("rollout", 0.3, "--store", store)
    assert fused({"role": "assistant", "content": "So."}, user("And then?")) == sides[0.3]
    assert served.total("rollout_ttft_seconds_count") == 4 * 24  # A share of 0 has no sides.


@pytest.mark.parametrize("value", ["exact", "Exact", "excat"])
def test_a_request_opts_out_by_a_header(serve, value):
    served, body = (
        serve(),
        {
            "cache_salt": uuid.uuid4().hex,
            "messages": [user(QUESTION)],
            "documents": [A, B, C],
            "on_miss": "inline",
        },
    )
    replies = [
        served.http.post("/v1/chat/completions", json=body | {"max_tokens": 1}, headers=headers)
        for headers in ({}, {"X-QCFuse": value})
    ]
    assert list(map(method_of, replies)) == ["qcfuse", "full"]


def test_a_bad_share_is_refused_and_a_damaged_one_stops_fusion(cli, rag, store, tmp_path, caplog):
    assert "from 0 to 1" in cli("rollout", 5, "--store", store)[2]
    assert "There is no store" in cli("rollout", 0.5, "--store", tmp_path / "typo")[2]
    assert read_share(folder := StoreFolder(store)) == 1
    (store / "rollout").write_text("half")
    assert (read_share(folder), "Nothing is fused" in caplog.text) == (0, True)


def own_server(tiny, store, **environment):
    with QCFuse(tiny(), store, device="cpu", dtype="float32") as rag:
        rag.precompute(TEXTS[:6])
    options = ["--enable-cache-report", "--enable-metrics", "--served-model-name", "chat"]
    return sglang_worker(store, *options, model=tiny(), QCFUSE_FIND="1", **ALWAYS_FUSE, **environment)


def notices(turn):
    return f"Turn {turn}.\n" + "\n\n".join(TEXTS[:6]) + f"\n\n{QUESTION}"


@pytest.mark.sglang
def test_sglangs_own_routes_opt_out_and_follow_the_share(tiny, store):
    turns = iter(range(100))

    def fused(headers=None):
        """On each route."""
        bodies = {
            "/generate": lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}},
            "/v1/completions": lambda text: {"model": "chat", "prompt": text, "max_tokens": 1},
            "/v1/chat/completions": lambda text: {"model": "chat", "messages": [user(text)], "max_tokens": 1},
            "/v1/responses": lambda text: {"model": "chat", "input": text, "max_output_tokens": 4},
        }
        found = []
        for route, body in bodies.items():
            before = metric(own.url, "chunk_hits_total")
            httpx.post(
                own.url + route, json=body(notices(next(turns))), headers=headers, timeout=300
            ).raise_for_status()
            found.append(metric(own.url, "chunk_hits_total") > before)
        return found

    with own_server(tiny, store) as own:
        assert (fused(), fused(EXACT)) == ([True] * 4, [False] * 4)
        set_share(StoreFolder(store), 0)
        assert fused() == [False] * 4
        set_share(StoreFolder(store), 0.5)
        assert 0 < sum(fused() + fused() + fused()) < 12


@pytest.mark.sglang
def test_sglangs_own_server_shadows(tiny, store, summary):
    with own_server(tiny, store, QCFUSE_SHADOW="1") as own:
        for turn in range(3):
            body = {"text": notices(turn), "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
            ours, plain = (
                httpx.post(f"{own.url}/generate", json=body | more, headers=headers, timeout=300).json()
                for headers, more in (({}, {}), (EXACT, {"cache_salt": "plain"}))
            )
            assert ours["output_ids"] == plain["output_ids"]
        eventually(lambda: metric(own.url, "audit_divergence_count") == 3)
        found = summary(own.url, "--json")
        assert (found["audited"], found["reused_share"] > 0.3) == (3, True), json.dumps(found)
        assert metric(own.url, "chunk_hits_total") == 0


def test_the_dashboard_and_the_alerts_use_metrics_that_a_server_has(serve):
    served = serve(shadow=1)
    served.post("/v1/precompute", documents=[A, B, C]).raise_for_status()
    served.chat(documents=[A, B, C])
    eventually(lambda: served.total("audit_divergence_count"))
    used = {
        name for file in (ROOT / "deploy").iterdir() for name in re.findall(r"qcfuse_\w+", file.read_text())
    }
    assert len(used) > 8
    assert used <= set(re.findall(r"^qcfuse_\w+", served.http.get("/metrics").text, re.MULTILINE))
