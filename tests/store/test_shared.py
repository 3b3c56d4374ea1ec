"""Replicas that share a real Redis or Valkey, which comes and goes."""

import gc
import random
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
from qcfuse.cache import shared
from qcfuse.cache.shared import SharedBackend
from qcfuse.cache.transfer import MIN_SHARED_RATE
from qcfuse.config import Settings
from qcfuse.engines.sglang.launch import free_port
from qcfuse.query import Query
from qcfuse.store.passage_index import PassageIndex
from qcfuse.store.shared import exchange, redis_state
from qcfuse_eval.bench.servers import local_service
from servers import ALWAYS_FUSE, eventually, served, sglang_worker
from store.test_deletion import SECRET, holders
from store.test_format import FIXTURES

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs valkey-server or redis-server")

GIVEN = {"passages": [A, B, C], "max_tokens": 2, "top_logprobs": 3, "ratio": 0.3}
LONG = " ".join(TEXTS[:22])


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


def test_a_removal_during_an_outage_also_takes_what_was_learned_meanwhile(replica, server, caplog, tmp_path):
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
    passage_ids = {known.passage_id for known in one._runtime.remover.index.learned()}
    eventually(lambda: {path.name[:32] for path in kv_files(tmp_path / "one")} <= passage_ids)
    eventually(lambda: {key.decode().split(":")[-1][:32] for key in server.keys("kv")} <= passage_ids)


def test_the_service_says_that_a_removal_has_not_reached_the_others(server, tiny, store, caplog):
    with served(tiny(), store, shared_store=server.url) as own:
        own.post("/v1/documents", documents=[{"id": name, "text": name} for name in "ab"])
        assert own.post("/v1/forget", documents=[A]).json() == {"passages": 1, "removed": 0}
        server.kill()
        assert "has not reached the other replicas" in own.post("/v1/forget", documents=[A]).json()["warning"]
        assert "has not reached the other replicas" in caplog.text
        assert "has not reached the other replicas" in own.http.delete("/v1/documents/a").json()["warning"]
        server.start()
        eventually(lambda: not own.service.runtime.remover.is_unshared())
        assert "warning" not in own.http.delete("/v1/documents/b").json()


def test_the_command_says_so_too_while_the_service_is_stopped(replica, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("qcfuse.cli.store._PASSED_ON_S", 0.1)
    with replica("one") as one:
        teach(one)
    two = replica("two")
    assert (
        "has not reached the other replicas" in cli("store", "forget", P[1], "--store", tmp_path / "one")[1]
    )
    assert P[1] in learned(two)
    replica("one")
    assert learned(two) == {P[0], *P[2:4]}


def test_a_removal_on_one_replica_leaves_anothers_document_to_be_found(replica, tmp_path):
    (path := tmp_path / "note.txt").write_text(P[0])
    one, two = replica("one"), replica("two")
    for rag in (one, two):
        rag.add(path)
        rag.precompute(P[1:2])
    one.remove(path)
    one.forget(P[1:2])
    assert [bool(ask(rag, [text]).found_tokens) for rag in (one, two) for text in P[:2]] == [0, 0, 1, 0]


def test_a_replica_scrubs_a_removal_that_it_hears_of_as_it_closes(replica, tmp_path, monkeypatch):
    monkeypatch.setattr("qcfuse.store.shared.exchange._ROUND_S", 3600)
    one, two = replica("one"), replica("two")
    for rag in (one, two):
        rag.precompute([SECRET])
    assert holders(tmp_path / "two", one._runtime, SECRET)
    one.forget([SECRET])
    two.close()
    assert holders(tmp_path / "two", one._runtime, SECRET) == set()


def test_stores_that_commit_514b615_shared_keep_what_they_all_have(replica, server, tmp_path):
    """Their earlier log is still on the server."""
    server.client.xadd(redis_state.LOG, {"changes": "[[], [], [], 0]"}, "3-0")
    for name in ("one", "two"):
        shutil.copytree(FIXTURES / "store-format-1-shared", tmp_path / name)
    one = replica("one")
    assert learned(one) == learned(replica("new", learned_ttl="11000d")) == {C, TEXTS[2]}
    index = PassageIndex(tmp_path / "two" / "passages")  # As if that commit had forgotten it in an outage.
    index.remove([known.passage_id for known in index.learned()[:1]])
    assert learned(replica("two")) == learned(one) and len(learned(one)) == 1


def test_a_replica_that_the_log_has_left_behind_keeps_only_what_is_still_shared(replica, server):
    teach(one := replica("one"))
    wait_until_shared(server)
    replica("late").close()
    one.forget([P[1]])
    one.forget(["Some other text."])
    server.client.xtrim(redis_state.LOG, 1, approximate=False)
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
    server.client.set(redis_state.LOG, "?")
    two = replica("two")
    assert_same_distribution(answer := two.ask(QUESTION, **GIVEN), expected)
    assert (counts(answer), learned(two)) == ((0, 3), set())
    assert counts(replica("three").ask(QUESTION, **GIVEN)) == (3, 0)


def test_a_closed_replica_no_longer_calls_the_shared_store(replica, server):
    gc.disable()  # Collecting what was left running would hide it.
    try:
        with replica("one") as one:
            teach(one)
        server.client.config_resetstat()
        time.sleep(3 * exchange._ROUND_S)
        assert server.client.info("commandstats").keys() == {"cmdstat_config|resetstat"}
    finally:
        gc.enable()


def test_a_damaged_file_on_one_replica_leaves_the_shared_copy(replica, server, tmp_path):
    (one := replica("one", prefix_budget=0)).precompute([A])
    (path,) = kv_files(tmp_path / "one")
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert one.ask(QUESTION, passages=[A], max_tokens=1, on_miss="background").stats.chunk_hits == 0
    one.close()
    assert server.client.info("commandstats")["cmdstat_set"]["calls"] == len(server.keys("kv")) == 1


def test_an_entry_beyond_the_servers_limit_is_shared_in_parts(replica, server, tmp_path, caplog):
    for limit in ("proto-max-bulk-len", "client-query-buffer-limit"):
        server.client.config_set(limit, "1mb")
    one, two, given = replica("one"), replica("two"), GIVEN | {"passages": [LONG]}
    expected = one.ask(QUESTION, **given)
    eventually(lambda: server.keys("kv"))
    assert_same_distribution(answer := two.ask(QUESTION, **given), expected, 0)
    assert answer.stats.tier_hits == {"shared": 1}
    (ours,), (theirs,) = kv_files(tmp_path / "one"), eventually(lambda: kv_files(tmp_path / "two"))
    assert ours.read_bytes() == theirs.read_bytes() and ours.stat().st_size > 1 << 20
    assert server.client.ttl(*server.keys("kv")) > 3600
    one.forget([LONG])
    assert (server.keys("kv"), server.keys("draft"), "Nothing is shared" in caplog.text) == ([], [], False)


def test_any_range_of_a_value_in_parts_reads_back_and_one_that_does_not_fit_leaves_nothing(server):
    draw, part = random.Random(0), shared.PART_BYTES
    data = draw.randbytes(140 * part)
    shared.store_value(server.client, "key", [data[:5], data[5 : 3 * part], b"", data[3 * part :]], 60)
    value = shared.look_up_value(server.client, "key")
    ranges = [(0, len(data)), (part, 2 * part), *(sorted(draw.sample(range(len(data)), 2)) for _ in range(9))]
    assert (value.size, value.head) == (len(data), data[:part])
    assert all(shared.fetch_value(server.client, "key", value, a, b) == data[a:b] for a, b in ranges)
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 10**6)
    with pytest.raises(redis.OutOfMemoryError):
        shared.store_value(server.client, "other", [data], 60)
    assert server.client.keys() == [b"key"]


def test_a_new_replica_has_timed_the_shared_store_before_its_first_request(replica):
    replica("one").precompute([LONG])
    cache = replica("new")._runtime.engine.chunks.cache
    cache.flush().result()
    assert (cache.readers.bytes_read > 10**6, cache.readers.rate("shared") != MIN_SHARED_RATE) == (
        True,
        True,
    )


def test_no_request_waits_for_a_shared_store_that_has_not_been_timed(replica, monkeypatch):
    monkeypatch.setattr(SharedBackend, "time_reads", lambda *_: None)  # As if it had been empty or down then.
    replica("one").precompute([LONG])
    (engine := (new := replica("new"))._runtime.engine).planner.enabled = True
    readers = engine.chunks.cache.readers
    with pytest.raises(ZeroDivisionError):
        readers.read("shared", 10**9, lambda: 1 / 0).result()
    assert readers.rate("shared") == MIN_SHARED_RATE, "a read that failed tells no rate"
    stats = new.ask(QUESTION, passages=[LONG], on_miss="background", max_tokens=1).stats
    assert (stats.tier_hits, "fusion would lose" in stats.fallback_reason) == ({"shared": 1}, True)
    eventually(lambda: readers.rate("shared") != MIN_SHARED_RATE)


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


@pytest.mark.sglang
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
