"""No caller can stall the service for another. These tests look at order, and time nothing."""

import re
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import anyio
import pytest

from helpers import QUESTION, A, B, assert_same_distribution, kv_files
from qcfuse import Passage
from qcfuse.query import Query
from qcfuse.rag.chunker import split_lazily
from qcfuse.utils.fair_queue import FairQueue, IdleQueue
from servers import eventually

CHAT = "/v1/chat/completions"
TABLE = "a | b | c\n---|---|---\n"
# These penalties lock any model into repeating itself, so that no answer ends of its own accord.
ENDLESS = {
    "messages": [{"role": "user", "content": QUESTION}],
    **{"max_tokens": 4000, "frequency_penalty": -2, "presence_penalty": -2, "repetition_penalty": 0.1},
}


def book(chunks):
    """A document of so many chunks, which no other has."""
    mark = uuid.uuid4().hex[:6]
    text = "\n\n".join(f"Berth {number} of {mark}. " + "Harbourmasters " * 60 for number in range(chunks))
    return {"documents": [{"id": "book", "text": text}]}


@contextmanager
def paused(monkeypatch, target, name):
    """Each call of the method waits until this ends. Yields the list of the calls that have begun."""
    original, calls, resumed = getattr(target, name), [], threading.Event()

    def wait(*args, **kwargs):
        calls.append(args)
        assert resumed.wait(60)
        return original(*args, **kwargs)

    monkeypatch.setattr(target, name, wait)
    try:
        yield calls
    finally:
        resumed.set()


def test_tenants_take_turns_and_one_that_leaves_loses_its_place():
    order = []

    async def use(turns, tenant, patience_s=None):
        with anyio.move_on_after(patience_s):
            async with turns.place(tenant):
                order.append(tenant)

    async def main():
        turns = FairQueue(1)
        async with anyio.create_task_group() as tasks, turns.place("a"):
            for tenant in "aaabbc":
                tasks.start_soon(use, turns, tenant)
            await use(turns, "d", 0.01)
        assert turns.idle_for(0)

    anyio.run(main)
    assert "".join(order) == "bcabaa"


def test_background_work_waits_for_quiet_but_gets_its_share():
    steps = []

    async def step(background, name):
        async with background.step("a"):
            await anyio.sleep(0.001)
            steps.append(name)

    async def main():
        running = FairQueue(1)
        meek, owed = (IdleQueue(running.idle_for, 0, share) for share in (1e-9, 0.5))
        async with anyio.create_task_group() as tasks, running.place("b"):
            await step(meek, "first")
            tasks.start_soon(step, meek, "when quiet")
            for _ in range(3):
                await step(owed, "owed")

    anyio.run(main)
    assert steps == ["first", "owed", "owed", "owed", "when quiet"]


@pytest.mark.parametrize("phase", ["vectors", "precompute"])
def test_an_upload_gives_way_to_a_chat_and_ends_when_its_client_leaves(serve, monkeypatch, phase):
    served = serve()
    runtime = served.service.runtime
    target = runtime.corpus if phase == "vectors" else runtime
    with ExitStack() as uploads, ThreadPoolExecutor(1) as thread:
        with paused(monkeypatch, target, phase) as steps:
            for _ in range(4 if phase == "vectors" else 1):
                uploads.enter_context(served.send("/v1/documents", book(400 if phase == "vectors" else 16)))
            eventually(lambda: steps)
            generate, before_the_chat = runtime.generate, []
            monkeypatch.setattr(
                runtime, "generate", lambda *a: before_the_chat.append(len(steps)) or generate(*a)
            )
            chat = thread.submit(served.chat, "two", cache_salt=CHAT)
            eventually(lambda: before_the_chat or not served.service.workers._running.idle_for(0))
        assert (chat.result().status_code, before_the_chat) == (200, [1])
    eventually(lambda: served.total("requests_in_flight") == 0)
    assert len(steps) < 16
    assert max(len(step[1 if phase == "vectors" else 0]) for step in steps) <= 4
    assert runtime.corpus.catalogue.totals("one").documents == (phase == "precompute")


def test_a_document_that_is_deleted_during_its_upload_leaves_no_kv(serve, monkeypatch):
    served = serve()
    with ThreadPoolExecutor(2) as threads:
        with paused(monkeypatch, served.service.runtime.engine, "precompute") as steps:
            added = threads.submit(served.post, "/v1/documents", **book(6))
            eventually(lambda: steps)
            passage_ids = tuple(served.service.runtime.corpus.catalogue.passage_ids())
            assert len(passage_ids) == 6
            deleted = threads.submit(served.http.delete, "/v1/documents/book")
            eventually(lambda: len(served.service.workers._indexing._turns._waiting) == 1)
        assert (deleted.result().json()["deleted"], added.result().json()["encoded"]) == (True, 1)
    assert [path for path in kv_files(served.kv_store) if path.name.startswith(passage_ids)] == []


def test_files_that_are_removed_while_they_are_indexed_leave_no_kv(rag, docs, store, monkeypatch):
    engine = rag._runtime.engine
    precompute = engine.precompute
    monkeypatch.setattr(engine, "precompute", lambda *args: rag.remove(docs) and precompute(*args))
    assert (rag.add(docs).encoded, kv_files(store)) == (3, [])


def test_a_tenant_that_fills_the_queue_and_the_running_places_keeps_nobody_out(serve):
    served = serve(running=2, places=4)
    with ExitStack() as connections:
        for count, withheld in enumerate((0, 0, 1, 1), 1):
            connections.enter_context(served.send(CHAT, ENDLESS, withheld=withheld))
            eventually(lambda count=count: served.total("requests_in_flight") == count)
        assert (served.chat("one").status_code, served.chat("two", cache_salt=CHAT).status_code) == (429, 200)
        assert served.total("ttft_seconds_count") == 1, "it did not wait for an endless answer to end"
    eventually(lambda: served.total("requests_in_flight") == 0)
    assert served.total("cancelled_total") == 2


@pytest.mark.parametrize("tenant", ["one", "two"])
@pytest.mark.parametrize("serve", ["transformers"], indirect=True)  # SGLang batches them with the new one.
def test_long_answers_let_a_new_request_have_its_turn(serve, monkeypatch, tenant):
    monkeypatch.setattr("qcfuse.server.service._TIME_SLICE_S", 0.05)
    served = serve(running=2, places=8)
    with ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(served.send(CHAT, ENDLESS))
        eventually(lambda: served.total("requests_in_flight") == 3)
        assert served.chat(tenant, cache_salt=CHAT).status_code == 200
        assert served.total("ttft_seconds_count") == 1, "it did not wait for an endless answer to end"
    eventually(lambda: served.total("requests_in_flight") == 0)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_an_answer_that_is_swapped_out_frees_its_kv_and_goes_on_unchanged(
    open_rag, tiny, store, family, caplog
):
    runtime = open_rag(tiny(family), prefix_budget=0)._runtime
    query = Query.of(QUESTION, passages=[A, B], max_tokens=6, top_logprobs=3)
    expected, generation, files = (
        runtime.generate(query).finish(),
        runtime.generate(query),
        {*store.iterdir()},
    )
    (sequence,) = runtime.engine._sequences.values()
    assert (
        not runtime.engine.swap_out(generation.request, store / "absent") and "keeps its place" in caplog.text
    )
    for _ in range(5):
        generation.advance()
        keys = weakref.ref(sequence.kv.keys)
        assert runtime.engine.swap_out(generation.request, store)
        assert (keys(), {*store.iterdir()}) == (None, files)
    assert_same_distribution(generation.finish(), expected, tolerance=0)


def test_every_wait_on_a_client_ends(serve):
    served = serve(timeout_s=0.3)

    def all_that_comes(connection):
        received = b""
        with connection, suppress(ConnectionResetError):
            while more := connection.recv(1 << 16):
                received += more
        return received

    deaf = served.send(CHAT, {**ENDLESS, "stream": True, "logprobs": True, "top_logprobs": 20})
    silent, half_a_head = served.connect(), served.connect(b"POST /v1/search HTTP/1.1\r\nHo")
    second_head = served.connect(b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert second_head.recv(12) == b"HTTP/1.1 200"
    second_head.sendall(b"GET /li")
    half_a_body = served.send(CHAT, ENDLESS, withheld=1)
    assert all_that_comes(silent) == all_that_comes(half_a_head) == b""
    assert all_that_comes(second_head).endswith(b'{"status":"ok"}')
    assert all_that_comes(half_a_body).startswith(b"HTTP/1.1 408")
    eventually(lambda: served.total("cancelled_total") == 1)
    assert b"[DONE]" not in all_that_comes(deaf)
    eventually(lambda: served.total("requests_in_flight") == 0)


def test_a_client_is_not_dropped_for_the_services_own_slowness(serve, monkeypatch):
    served = serve(timeout_s=0.2)
    with ThreadPoolExecutor(1) as thread:
        with paused(monkeypatch, served.service.runtime, "generate") as calls:
            chat = thread.submit(served.chat)
            eventually(lambda: calls)
            with served.connect() as later:
                assert later.recv(1) == b"", "so the timeout has passed"
        assert chat.result().status_code == 200


@pytest.mark.parametrize(
    "text",
    ["Ferries sail. " * 30_000, TABLE + "1 | 2 | 3\n" * 40_000, f"{TABLE}1 | 2 | 3\n\n" * 12_000],
    ids=["prose", "one table", "many tables"],
)
def test_the_first_chunk_comes_before_the_whole_document_is_read(text):
    counted = set()
    marked = re.sub(r"1 |sail", lambda found: f"@{found.start()} ", text)
    next(
        split_lazily(
            Passage(marked), lambda part: counted.update(re.findall(r"@(\d+)", part)) or len(part), 224
        )
    )
    assert 0 < max(map(int, counted)) < 110_000 < len(text) / 3
