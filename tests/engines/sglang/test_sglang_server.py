"""SGLang's own server with $QCFUSE_FIND, started as a user types it."""

import re
import uuid

import httpx
import pytest

from finding.test_applications import TEXTS, pasted, until_quiet
from preloaded import preloaded
from servers import eventually, metric, sglang_worker

pytestmark = pytest.mark.sglang

FINDING = {"QCFUSE_FIND": "1", "QCFUSE_RATIO": "0.1"}


def teach(worker, passages):
    for order in (passages, passages[::-1]):
        worker.generate(None, 1, text=pasted(order))
    until_quiet(worker.store, len(passages))


def ask(worker, passages, count=1, **more):
    """No two prompts have a prefix in common."""
    return worker.generate(None, count, text=f"{uuid.uuid4().hex}\n{pasted(passages)}", **more)["meta_info"]


def test_it_starts_on_a_cpu_and_logs_counts_and_audits_what_it_fuses(tiny, tmp_path):
    variables = {"QCFUSE_AUDIT_RATE": "1", "QCFUSE_PLANNER": "off", "SERVER_SETUP": "as_typed", **FINDING}
    arguments, passages = ["--enable-metrics", "--log-level", "info"], TEXTS[:4]
    with sglang_worker(tmp_path / "worker", *arguments, model=tiny(), **variables) as worker:

        def total(name):
            return metric(worker.url, name)

        assert httpx.get(f"{worker.url}/server_info").json()["max_total_num_tokens"] == 32768
        teach(worker, passages)
        meta = ask(worker, passages[1:], 5, rid="mine")
        (line,) = [line for line in worker.log().splitlines() if "QCFuse fused" in line]
        fields = dict(re.findall(r"(\w+)=(\S+)", line))
        assert (fields["id"], fields["method"], fields["ratio"]) == ("'mine'", "qcfuse", "0.1")
        assert int(fields["cached_tokens"]) == meta["cached_tokens"] > 300
        assert total("chunk_hits_total") == int(fields["chunk_hits"]) >= 3
        assert total("recomputed_tokens_total") == int(fields["recomputed_tokens"])
        assert total("prompt_tokens_total") == meta["prompt_tokens"]
        assert 0 < total("ttft_seconds_sum") <= meta["e2e_latency"]

        eventually(lambda: total("audit_divergence_count") == 1)
        assert (total("audit_tokens_total"), total("audit_waiting"), total("default_ratio")) == (
            meta["completion_tokens"],
            0,
            0.1,
        )
        assert total("audit_divergence_sum") > 0.01
        assert total("ttft_seconds_count") == 1, "an audit is no request"


def test_the_planner_follows_the_real_costs(tiny, tmp_path):
    passages = TEXTS[:4]
    with sglang_worker(tmp_path / "worker", model=tiny(), **FINDING) as worker:

        def is_fused():
            return ask(worker, passages)["cached_tokens"] > 100

        worker.batches.slow_down(fused=0, ordinary=0.2)
        teach(worker, passages)
        eventually(is_fused)
        worker.batches.slow_down(fused=0.6, ordinary=0.2)
        assert sum([is_fused() for _ in range(20)][10:]) <= 2
        worker.batches.slow_down(fused=0, ordinary=0.2)
        assert any(is_fused() for _ in range(40))
        assert all(is_fused() for _ in range(3))


def test_bench_plugin_runs_both_sides(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QCFUSE_PLANNER", "off")
    options = ["--model", tiny(), "--limit", 2, "--requests", 4, "--clients", 2, "--rounds", 1, "--json"]
    with preloaded():
        status, result, errors = cli("bench", "plugin", *options, "--context-tokens", 600)
    assert status == 0, errors
    assert (result["same_outputs"], result["outputs"]) == (4, 4)
    assert result["off"]["cached_share"] < 0.1 < result["on"]["cached_share"]


def test_bench_host_counts_the_operations_of_sglangs_scheduler(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--engine", "sglang", "--tier", "device", "--context-tokens", 600, "--repeats", 1, "--json"]
    with preloaded():
        status, result, errors = cli("bench", "host", *options)
    assert status == 0, errors
    assert all(result["cases"][0]["phases"][phase]["operations"] for phase in ("probe", "recompute"))


def test_bench_shadow_compares_the_answers_of_both_sides(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--model", tiny(), "--limit", 6, "--share", 1, "--pause", 0.05, "--rounds", 1, "--json"]
    with preloaded():
        status, result, errors = cli("bench", "shadow", *options)
    assert status == 0, errors
    assert (result["same_answers"], result["answers"]) == (6, 6)
