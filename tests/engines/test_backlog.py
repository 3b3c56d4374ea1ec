import threading

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse.engines import backlog
from qcfuse.engines.base import Chunk
from servers import eventually


def test_a_miss_is_prefilled_in_place_and_stored_later(rag, store):
    rag.precompute([A * 2, B * 2])
    options = {"passages": [C, A * 2, B * 2], "max_tokens": 2, "top_logprobs": 2}
    answer = rag.ask(QUESTION, on_miss="background", ratio=0, **options)
    context = rag.ask(QUESTION, passages=[C], method="full", max_tokens=1).recomputed_positions
    assert (counts(answer), answer.recomputed_positions) == ((2, 1), context)
    eventually(lambda: len(kv_files(store)) == 3)
    assert counts(rag.ask(QUESTION, on_miss="background", **options)) == (3, 0)


def test_with_no_hits_the_answer_is_full_prefills(rag):
    options = {"passages": [A, B], "max_tokens": 4, "top_logprobs": 2}
    answer = rag.ask(QUESTION, on_miss="background", **options)
    assert_same_distribution(answer, rag.ask(QUESTION, method="full", **options), tolerance=0)


def test_the_queue_is_bounded_waits_while_busy_and_drops_what_is_forgotten(monkeypatch, caplog):
    monkeypatch.setattr(backlog, "_MOST_CHUNKS", 3)
    monkeypatch.setattr(backlog, "_PATIENCE_S", 600)
    done, idle, asked = [], threading.Event(), threading.Semaphore(0)
    queue = backlog.Backlog(
        lambda chunks, _: done.extend(chunks), busy=lambda: asked.release() or not idle.is_set()
    )
    chunks = [Chunk((number,), f"owner-{number}") for number in range(5)]
    queue.add(chunks, None)
    assert "2 were left out" in caplog.text
    assert all(asked.acquire(timeout=10) for _ in range(10))
    assert done == []
    queue.cancel(["owner-1"])
    idle.set()
    eventually(lambda: done == [chunks[0], chunks[2]])


def test_an_engine_that_is_never_idle_still_fills_its_cache(monkeypatch):
    monkeypatch.setattr(backlog, "_PATIENCE_S", 0.1)
    done = []
    backlog.Backlog(lambda chunks, _: done.extend(chunks), busy=lambda: True).add(
        [Chunk((1,), "owner")], None
    )
    assert eventually(lambda: done) == [Chunk((1,), "owner")]


def test_on_a_full_disk_a_passage_is_encoded_only_when_it_is_missed_again(open_rag, store):
    with open_rag() as rag:
        rag.precompute([A, B])
    rag = open_rag(disk_budget=sum(file.stat().st_size for file in kv_files(store)) + 100)
    queued = []
    rag._runtime.engine._backlog.add = lambda chunks, _: queued.append(len(chunks))
    for passage in (C, "Yes.", C):
        rag.ask(QUESTION, passages=[A, passage], on_miss="background", max_tokens=1)
    rag.forget([B])
    rag.ask(QUESTION, passages=[A, "No."], on_miss="background", max_tokens=1)
    assert queued == [0, 0, 1, 1]
