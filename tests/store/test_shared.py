"""Replicas that share a real Redis or Valkey, which comes and goes."""

import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import pytest
import redis

from finding.test_applications import pasted
from finding.test_finding import TEXTS, P, numbered
from helpers import QUESTION, A, B, C, assert_same_distribution, counts, fit_correction, kv_files
from qcfuse import RequestError
from qcfuse.config import Settings
from qcfuse.engines.sglang.launch import free_port
from qcfuse.query import Query
from qcfuse.store.shared import board
from qcfuse_eval.bench.local_service import local_service
from servers import ALWAYS_FUSE, eventually, sglang_worker

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs valkey-server or redis-server")

GIVEN = {"passages": [A, B, C], "max_tokens": 2, "top_logprobs": 3, "ratio": 0.3}


class Server:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"redis://:secret@127.0.0.1:{self._port}"
        self.client, self.snapshot = redis.Redis.from_url(self.url, retry=None), folder / "dump.rdb"

    def start(self):
        def answers():
            with suppress(redis.ConnectionError):
                return self.client.ping()

        options = ["--port", str(self._port), "--bind", "127.0.0.1", "--save", "", "--requirepass", "secret"]
        self.process = subprocess.Popen([PROGRAM, *options], cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """Empty, unless it has saved a snapshot."""
        self.kill()
        self.start()

    def keys(self, kind):
        return self.client.keys(f"qcfuse:1:{kind}:*")


@pytest.fixture
def server(tmp_path):
    (server := Server(tmp_path)).start()
    yield server
    server.kill()


@pytest.fixture
def replica(server, open_rag, tmp_path, monkeypatch):
    monkeypatch.setenv("QCFUSE_PLANNER", "off")
    return lambda name, **options: open_rag(store=tmp_path / name, shared_store=server.url, **options)


def ask(rag, passages, **options):
    query = Query.of(numbered(passages), context="find", max_tokens=1, on_miss="background", **options)
    return rag._runtime.generate(query).finish().stats


def learned(rag, tenant="default"):
    return {own.text for own in rag._runtime.finder.learned(tenant)}


def teach(rag, passages=P[:4], **options):
    for order in (passages, passages[::-1]):
        ask(rag, order, **options)
    assert learned(rag, options.get("tenant", "default")) >= set(passages[1:-1])


def wait_until_shared(server, count=4):
    eventually(lambda: min(len(server.keys("kv")), len(server.keys("known"))) >= count)


def test_a_new_replica_reuses_on_its_first_request_what_two_others_learned(replica, server, tmp_path):
    teach(replica("one"))
    teach(replica("two"), TEXTS[4:8], salt="s")
    wait_until_shared(server, 8)
    new = replica("new")
    assert ask(new, P[2::-1]).tier_hits == ask(new, TEXTS[6:3:-1], salt="s").tier_hits == {"shared": 3}
    assert ask(new, P[:3], tenant="other").found_tokens == ask(new, P[:3], salt="t").found_tokens == 0
    eventually(lambda: len(kv_files(tmp_path / "new")) == 6)
    assert ask(new, P[1:3]).tier_hits == {"disk": 2}
    assert "secret" not in (tmp_path / "new" / "qcfuse-store.json").read_text()


def test_shared_kv_gives_the_same_answer_and_the_planner_times_its_reads(replica, server, monkeypatch):
    expected = replica("one").ask(QUESTION, **GIVEN | {"passages": [A * 9, B * 9]})
    assert_same_distribution(
        (two := replica("two")).ask(QUESTION, **GIVEN | {"passages": [A * 9, B * 9]}), expected, 0
    )
    engine = two._runtime.engine
    assert engine.chunks.cache.readers.rate("shared") > 0
    monkeypatch.setattr(engine.chunks.cache.readers, "rate", lambda place: 1e3 if place == "shared" else None)
    engine.planner.enabled = True
    replica("three").precompute([C * 9])
    stats = two.ask(QUESTION, passages=[C * 9], on_miss="background", max_tokens=1).stats
    assert (stats.tier_hits, "fusion would lose" in stats.fallback_reason) == ({"shared": 1}, True)


def test_a_removal_holds_at_once_on_a_running_replica_and_later_on_a_stopped_one(replica, server, tmp_path):
    one, two, stopped = map(replica, ("one", "two", "stopped"))
    teach(one)
    wait_until_shared(server)
    assert ask(two, P[:4]).chunk_hits == ask(stopped, P[:4]).chunk_hits == 4
    stopped.close()
    two.forget([P[1]])
    assert len(server.keys("kv")) == len(server.keys("known")) == 3
    for rag in (one, replica("stopped")):
        stats = ask(rag, P[1:2])
        assert (stats.found_tokens, stats.cached_prefix_tokens, learned(rag)) == (0, 0, {P[0], *P[2:4]})
    assert len(kv_files(tmp_path / "stopped")) == len(kv_files(tmp_path / "one")) == 3


def test_the_command_forgets_everywhere_through_the_service_on_its_store(replica, server, cli, tmp_path):
    one, two = replica("one"), replica("two")
    teach(one)
    eventually(lambda: len(learned(two)) == 4)
    assert cli("store", "forget", "--all", "--store", tmp_path / "two", "--json")[1] == {"removed": 4}
    eventually(lambda: not learned(one) and not server.keys("known"))


def test_a_removal_during_an_outage_also_takes_what_was_learned_meanwhile(replica, server, caplog):
    one, two = replica("one"), replica("two")
    teach(one, TEXTS[4:8])
    eventually(lambda: len(learned(two)) == 4)
    server.kill()
    teach(one)
    two.forget([P[1], TEXTS[5]])
    assert "Nothing is shared, removals included" in caplog.text
    server.start()
    kept = {TEXTS[4], *TEXTS[6:8]}
    eventually(lambda: learned(one) == learned(two) == kept)
    assert eventually(partial(learned, replica("new"))) == kept


def test_a_replica_that_the_log_has_left_behind_keeps_only_what_is_still_shared(replica, server):
    teach(one := replica("one"))
    wait_until_shared(server)
    replica("late").close()
    one.forget([P[1]])
    one.forget(["Some other text."])
    server.client.xtrim(board.LOG, 1, approximate=False)
    assert learned(replica("late")) == {P[0], *P[2:4]}


@pytest.mark.slow
def test_text_lives_while_any_replica_uses_it_and_then_expires_everywhere(replica, server):
    one, two = (replica(name, learned_ttl=4) for name in ("one", "two"))
    teach(one)
    for _ in range(12):
        ask(two, P[1:3], tenant="default")
        time.sleep(0.5)
    assert learned(one) == set(P[1:3])
    one.close()
    two.close()
    eventually(lambda: not server.keys("known") and not server.keys("kv"), 10)


def test_killing_it_under_load_fails_no_request_and_reuse_returns_with_it(replica, server):
    teach(one := replica("one"))
    wait_until_shared(server)
    diskless = replica("diskless", disk_budget=0, prefix_budget=0)
    with ThreadPoolExecutor(2) as clients:
        answers = [clients.submit(ask, diskless, P[:4]) for _ in range(16)]
        assert answers[2].result().tier_hits == {"shared": 4}
        server.kill()
        assert "shared" not in [answer.result() for answer in answers][-1].tier_hits
    server.start()
    eventually(lambda: ask(one, P[::-1]) and len(server.keys("kv")) >= 4)
    wait_until_shared(server)
    assert ask(replica("new"), P[:3]).tier_hits == {"shared": 3}


def test_a_store_that_hangs_is_left_alone_until_it_answers(replica, server, caplog):
    expected, two = replica("one").ask(QUESTION, **GIVEN), replica("two")
    server.process.send_signal(signal.SIGSTOP)
    assert_same_distribution(answer := two.ask(QUESTION, **GIVEN), expected)
    assert (counts(answer), "until the shared store is well" in caplog.text) == ((0, 3), True)
    server.process.send_signal(signal.SIGCONT)
    eventually(lambda: "answers again" in caplog.text)


def test_a_full_store_still_serves_and_still_carries_a_removal(replica, server, caplog):
    one, two = replica("one"), replica("two")
    teach(one)
    one.precompute([text * 4 for text in TEXTS[5:9]])
    eventually(lambda: len(server.keys("kv")) == 8 and len(learned(two)) == 4)
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] - 10**6)
    assert counts(two.ask(QUESTION, **GIVEN)) == (0, 3)
    assert (ask(two, P[:3]).tier_hits, "takes no new KV" in caplog.text) == ({"shared": 3}, True)
    one.forget([P[1]])
    assert ask(two, P[1:2]).found_tokens == 0


@pytest.mark.parametrize("damage", [lambda v: v[:-1] + bytes([v[-1] ^ 1]), lambda v: v[:999], lambda _: b"?"])
def test_damaged_bytes_cost_only_reuse(replica, server, damage):
    with replica("one") as one:
        expected = one.ask(QUESTION, **GIVEN)
        teach(one)
    for key in [*server.keys("kv"), *server.keys("known")]:
        server.client.set(key, damage(server.client.get(key)[:-1]))
    server.client.set(board.LOG, "?")
    two = replica("two")
    assert_same_distribution(answer := two.ask(QUESTION, **GIVEN), expected)
    assert (counts(answer), learned(two)) == ((0, 3), set())
    assert counts(replica("three").ask(QUESTION, **GIVEN)) == (3, 0)


def test_a_replica_starts_with_the_latest_calibration(replica, open_rag, tmp_path):
    with open_rag(store=tmp_path / "one") as rag:
        fit_correction(rag._runtime, [[A, B, C]], ratio=0.2)
    one, two = (
        replica(name).ask(
            QUESTION, passages=[A * 40, B * 9], max_tokens=1, top_logprobs=3, method="qcfuse:cautious=false"
        )
        for name in ("one", "two")
    )
    assert one.stats.ratio == two.stats.ratio == 0.2
    assert_same_distribution(one, two, 0)


def test_a_bad_url_is_refused_without_its_password(open_rag):
    with pytest.raises(RequestError, match="redis://HOST:PORT") as refusal:
        open_rag(shared_store="http://:secret@127.0.0.1")
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_sglangs_own_server_and_the_service_share_what_each_learned(server, replica, tiny, tmp_path):
    teach(replica("one"))
    wait_until_shared(server)
    variables = {"QCFUSE_FIND": "1", **ALWAYS_FUSE}
    settings = Settings(shared_store=server.url)
    with sglang_worker(tmp_path / "worker", model=tiny(), settings=settings, **variables) as worker:
        assert worker.generate(None, 1, text=pasted(P[2::-1]))["meta_info"]["cached_tokens"] > 100
        for order in (TEXTS[4:8], TEXTS[7:3:-1]):
            worker.generate(None, 1, text=pasted(order))
        wait_until_shared(server, 8)
        with local_service(
            [
                "--store",
                tmp_path / "service",
                "--model",
                tiny(),
                "--dtype",
                "float32",
                "--context",
                "find",
                "--shared-store",
                server.url,
            ]
        ) as url:
            body = {"messages": numbered(TEXTS[4:7]), "max_tokens": 1}
            usage = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > 100
            httpx.post(f"{url}/v1/forget", json={"documents": [P[1]]}, timeout=60).raise_for_status()
        assert worker.generate(None, 1, text=pasted(P[1:2]))["meta_info"]["cached_tokens"] < 30
