"""Audits against full prefill, and the default ratio that they steer."""

import logging
import math
import random
import threading
import uuid
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest
import torch

from helpers import QUESTION, A, B, C, fit_correction, kv_files_of, stock_model
from qcfuse.cache.planner import CostEstimate
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.model_profile import save_profile
from qcfuse.monitoring import audits
from qcfuse.monitoring.audits import compare
from qcfuse.monitoring.controller import AUDITS_PER_STEP, RatioController, Target
from qcfuse.server import chat
from qcfuse.server.service import Defaults
from qcfuse_demo import CORPUS
from servers import eventually, served

TOTALS = ("divergence_sum", "divergence_count", "tokens_total", "same_tokens_total", "same_answers_total")


def at_once(served):
    """Audits need not wait for a quarter of a second of quiet."""
    served.service.workers._audits._quiet_s = 0
    return served


def audited(served, **fields):
    """The reply, and what its audit added to each of `TOTALS`."""
    before = [served.total(f"audit_{name}") for name in TOTALS]
    reply = served.chat(**{"on_miss": "inline", **fields}).raise_for_status().json()
    eventually(lambda: served.total("audit_waiting") == 0)
    return reply, [served.total(f"audit_{name}") - was for name, was in zip(TOTALS, before, strict=True)]


@pytest.fixture
def streams(monkeypatch):
    """Every answer that the service gives."""
    seen, fields = [], chat.answer_fields
    monkeypatch.setattr(chat, "answer_fields", lambda stream: seen.append(stream) or fields(stream))
    return seen


def test_an_audit_agrees_with_stock_transformers_on_the_answer_that_was_served(
    serve, streams, tiny, monkeypatch
):
    served, stock, salt = at_once(serve(audit_rate=1)), stock_model(tiny()), uuid.uuid4().hex
    generate = served.service.runtime.generate  # So that the served answer shows its whole distribution.
    monkeypatch.setattr(
        served.service.runtime, "generate", lambda q, t: generate(replace(q, top_logprobs=1024), t)
    )
    for fields in (
        {"documents": [A, B, C], "ratio": 0.2},
        {"documents": [C, A, B], "ratio": 0.3, "method": "cacheblend"},
        {"documents": ["The tide is out.", B, A * 2, C], "ratio": 0.2, "on_miss": "background"},
    ):
        reply, totals = audited(served, max_tokens=5, cache_salt=salt, **fields)
        answer = streams[-1].answer
        ids = torch.tensor([answer.prompt_token_ids + answer.token_ids[:-1]])
        full = stock(ids).logits[0, -5:].log_softmax(-1)
        fused = torch.tensor([[place[token] for token in range(1024)] for place in answer.top_logprobs])
        divergence = float((full.exp() * (full - fused)).sum(1).mean())
        same = int((full.argmax(1) == torch.tensor(answer.token_ids)).sum())
        assert divergence > 0.01
        assert totals == [pytest.approx(divergence, rel=0.01), 1, 5, same, same == 5]
    assert reply["qcfuse"]["stats"]["chunk_misses"] == 2


def test_at_ratio_1_the_divergence_is_zero_and_unfused_answers_are_not_audited(serve):
    served, fields = at_once(serve(audit_rate=1)), {"documents": [A, B, C], "cache_salt": uuid.uuid4().hex}
    forced = {"max_tokens": 40, "temperature": 1, "presence_penalty": -2, "frequency_penalty": -2}
    reply, totals = audited(served, ratio=1, **fields, **forced)
    tokens = min(reply["usage"]["completion_tokens"], 32)
    assert totals == [pytest.approx(0, abs=1e-5), 1, tokens, tokens, 1]
    again = audited(served, **fields)[0]["qcfuse"]["stats"]
    assert again["cached_prefix_tokens"] < 60 < again["context_tokens"], "the audit left it no exact KV"
    for unfused in ({"method": "full"}, {"documents": []}):
        assert audited(served, **fields | unfused)[1] == [0] * 5


def test_tokens_that_are_not_listed_count_as_one():
    full, fused = torch.tensor([[0.5, 0.3, 0.1, 0.1]]).log(), torch.tensor([[0.2, 0.4, 0.3, 0.1]]).log()
    full[0, 2:], fused[0, 3] = -math.inf, -math.inf
    expected = 0.5 * math.log(0.5 / 0.2) + 0.3 * math.log(0.3 / 0.4) + 0.2 * math.log(0.2 / 0.4)
    assert compare(full, fused) == (pytest.approx(expected), 1, 0)


def test_audits_wait_within_a_bound_and_bring_back_no_kv_that_was_removed(serve, monkeypatch):
    monkeypatch.setattr(audits, "MAX_WAITING", 2)
    served = serve(audit_rate=0.5)
    served.service.workers._audits._quiet_s = served.service.workers._audits._patience_s = 600
    passages = [f"{uuid.uuid4().hex} {text}" for text in (A, B)]
    for _ in range(10):
        served.chat(documents=passages, on_miss="inline")
    assert [served.total(f"audit_{name}") for name in ("waiting", "skipped_total")] == [2, 3]
    eventually(lambda: len(kv_files_of(served.kv_store, passages, "one")) == 2)
    assert served.post("/v1/forget", documents=passages).json()["removed"] == 2
    at_once(served)
    eventually(lambda: served.total("audit_waiting") == 0)
    assert [served.total(f"audit_{name}") for name in ("divergence_count", "skipped_total")] == [0, 5]
    assert kv_files_of(served.kv_store, passages, "one") == []


def test_a_chat_goes_between_an_audits_two_passes_and_a_failed_audit_is_counted(
    tiny, store, monkeypatch, caplog
):
    order, begun, arrived = [], threading.Event(), threading.Event()

    def score(engine, request):
        order.append("fused" if request.selector else "full")
        begun.set()
        assert arrived.wait(60)
        return 1 / 0 if order[-1] == "full" else real(engine, request)

    real = EmbeddedEngine.score
    monkeypatch.setattr(EmbeddedEngine, "score", score)
    with served(tiny(), store, audit_rate=1) as own:
        own.chat(documents=[A], on_miss="inline")
        assert begun.wait(60)
        generate = own.service.runtime.generate
        monkeypatch.setattr(own.service.runtime, "generate", lambda *a: order.append("chat") or generate(*a))
        with own.send("/v1/completions", {"prompt": QUESTION, "max_tokens": 1}):
            eventually(lambda: not own.service.workers._running.idle_for(0))
            arrived.set()
            eventually(lambda: own.total("audit_skipped_total") == 1)
    assert order == ["fused", "chat", "full"]
    assert "An audit failed: division by zero" in caplog.text


@pytest.mark.parametrize("start", [0.02, 0.9])
def test_the_controller_holds_the_mean_of_a_heavy_tail_at_the_tolerance(start):
    def mean_at(ratio):
        return 0.3 * math.exp(-5 * ratio)

    draw, controller, held = random.Random(0), RatioController(start, Target(mean_at(0.3), 0, 1)), []
    for _ in range(2000):
        controller.observe(controller.ratio, mean_at(controller.ratio) * draw.lognormvariate(-0.72, 1.2))
        held.append(controller.ratio)
    assert fmean(map(mean_at, held[200:])) == pytest.approx(mean_at(0.3), rel=0.1)
    assert 0.2 < min(held[200:]) <= max(held[200:]) < 0.42


@pytest.mark.parametrize(("divergence", "limit"), [(9, 0.625), (0, 0.125)])
def test_the_controller_keeps_to_its_limits_and_ignores_older_answers(divergence, limit):
    controller = RatioController(0.3, Target(0.1, 0.125, 0.625))
    for _ in range(100):
        controller.observe(0.9, divergence)
    assert controller.ratio == 0.3
    for _ in range(100):
        controller.observe(controller.ratio, divergence)
    assert controller.ratio == limit


def test_only_default_requests_steer_and_a_requests_own_ratio_wins(tiny, store, streams, caplog):
    caplog.set_level(logging.INFO, "qcfuse")
    options = {"audit_rate": 1, "target": Target(1e-6, 0, 1), "defaults": Defaults(ratio=0.2)}
    with served(tiny(), store, **options) as own:
        for fields in [{"ratio": 0.2}, {"method": "epic"}] * 4 + [{}] * AUDITS_PER_STEP:
            assert own.total("default_ratio") == 0.2
            audited(at_once(own), documents=[A, B], **fields)
        assert own.total("default_ratio") == 0.3
        own.chat(documents=[A, B])
        own.chat(documents=[A, B], ratio=0.1)
    assert [stream.request.ratio.share for stream in streams[-2:]] == [0.3, 0.1]
    (change,) = [record.fields for record in caplog.records if record.msg == "default ratio changed"]
    assert (change["from"], change["to"], change["divergence"] > change["tolerance"]) == (0.2, 0.3, True)


def test_a_ratio_so_high_that_the_planner_fuses_nothing_comes_down(tiny, store):
    options = {"audit_rate": 1, "target": Target(0.1, 0, 1), "defaults": Defaults(ratio=1)}
    with served(tiny(), store, **options) as own:
        own.post("/v1/precompute", documents=[A, B])
        own.service.runtime.engine.planner.enabled = True
        experience = own.service.runtime.engine.planner.cost_history
        experience.cost_estimate = lambda fused, _: CostEstimate(1e6 if fused else 1, True, True)
        for _ in range(AUDITS_PER_STEP):
            reply, totals = audited(at_once(own), documents=[A, B], on_miss="background")
            assert (reply["qcfuse"]["stats"]["method_used"], totals) == ("full", [0] * 5)
        assert own.total("default_ratio") == 0.9


@pytest.mark.slow
def test_on_seeded_traffic_the_ratio_settles_at_the_tolerance_from_below_and_from_above(tiny, tmp_path):
    draw, passages = random.Random(0), [path.read_text()[:160] for path in sorted(CORPUS.iterdir())]
    traffic = [draw.sample(passages, 3) for _ in range(AUDITS_PER_STEP)]

    def means(rounds, **options):
        """The mean divergence of each round of the traffic."""
        sums = [0]
        with served(tiny(), tmp_path / "store", audit_rate=1, **options) as own:
            for _ in range(rounds):
                for documents in traffic:
                    at_once(own).chat(documents=documents, on_miss="inline")
                eventually(lambda: own.total("audit_waiting") == 0)
                sums.append(own.total("audit_divergence_sum"))
        return [(after - before) / len(traffic) for before, after in pairwise(sums)]

    (tolerance,) = means(1, defaults=Defaults(ratio=0.45))
    starts = [Defaults(method="qcfuse:cautious=false", ratio=ratio) for ratio in (0.05, 0.9)]
    low, high = (means(12, defaults=start, target=Target(tolerance, 0, 1)) for start in starts)
    assert low[0] > 1.5 * tolerance > tolerance / 1.5 > high[0]
    assert [fmean(low[-4:]), fmean(high[-4:])] == pytest.approx([tolerance] * 2, rel=0.15)


def test_an_audit_of_an_uncalibrated_default_with_a_miss_replays_what_was_served(
    serve, streams, tiny, monkeypatch
):
    served, salt = at_once(serve(audit_rate=1)), uuid.uuid4().hex
    served.post("/v1/precompute", documents=[A, B], cache_salt=salt)
    generate = served.service.runtime.generate
    monkeypatch.setattr(
        served.service.runtime, "generate", lambda q, t: generate(replace(q, top_logprobs=1024), t)
    )
    reply, totals = audited(served, documents=[A, C, B], cache_salt=salt, on_miss="background")
    answer = streams[-1].answer
    full = stock_model(tiny())(torch.tensor([answer.prompt_token_ids])).logits[0, -1].log_softmax(-1)
    fused = torch.tensor([answer.top_logprobs[0][token] for token in range(1024)])
    assert (reply["qcfuse"]["stats"]["chunk_misses"], reply["qcfuse"]["stats"]["ratio"]) == (1, 0.3)
    assert totals[0] == pytest.approx(float((full.exp() * (full - fused)).sum()), rel=0.01)


@pytest.mark.parametrize(
    "steering", [{}, {"audit_rate": 1, "target": Target(100, 0, 1)}], ids=["fixed", "steered"]
)
@pytest.mark.parametrize("fault", ["a short context", "a lost correction"])
def test_the_log_and_the_metrics_give_the_ratio_that_was_served_and_its_floors_hold(
    open_rag, tiny, store, caplog, fault, steering
):
    with open_rag() as rag:
        fit_correction(rag._runtime, [[A, B], [B, C]], ratio=0.125)
    if fault == "a lost correction":
        next(store.glob("correction-*")).unlink()
    caplog.set_level(logging.INFO, "qcfuse")
    with served(tiny(), store, **steering) as own:
        assert own.total("default_ratio") == (0.125 if fault == "a short context" else 0.3)
        for _ in range(AUDITS_PER_STEP + 1 if steering else 1):
            stats = audited(at_once(own), documents=[A, B, C])[0]["qcfuse"]["stats"]
        assert stats["ratio"] == own.total("default_ratio") == 0.3
        assert stats["recomputed_tokens"] == round(0.3 * stats["context_tokens"])
        share = own.total("recomputed_tokens_total") / own.total("context_tokens_total")
    logged = [record.fields for record in caplog.records if record.msg == "request"][-1]
    assert (logged["ratio"], logged["recomputed_tokens"]) == (0.3, stats["recomputed_tokens"])
    assert share == pytest.approx(0.3, abs=0.01)


def test_a_model_that_is_not_calibrated_says_so_once_at_start_up(serve, open_rag, store, caplog):
    served = serve()
    served.chat(documents=[A])
    (line,) = [message for message in caplog.messages if "calibrate" in message]
    assert f"`qcfuse calibrate --store {store} --model " in line
    runtime = served.service.runtime
    save_profile(runtime.folder, runtime.spec, runtime.profile, {})
    open_rag()
    assert sum("calibrate" in message for message in caplog.messages) == 1
