import threading

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse.engines import background_encoder
from qcfuse.prompt.tokens import Chunk, Span
from qcfuse.request import EncodeParams
from servers import eventually

ENCODE_PARAMS = EncodeParams((), "high-norm", 0.1, "tenant")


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


def test_the_queue_is_bounded_waits_while_busy_and_drops_what_is_forgotten(monkeypatch):
    monkeypatch.setattr(background_encoder, "_MAX_CHUNKS", 3)
    done, idle, asked = [], threading.Event(), threading.Semaphore(0)
    queue = background_encoder.BackgroundEncoder(
        lambda chunks, _: done.extend(chunks), busy=lambda: asked.release() or not idle.is_set()
    )
    chunks = [Chunk((number,), f"owner-{number}") for number in range(5)]
    queue.add(chunks, ENCODE_PARAMS)
    assert all(asked.acquire(timeout=10) for _ in range(10))
    assert done == []
    queue.cancel(["owner-3"])
    idle.set()
    eventually(lambda: done == [chunks[2], chunks[4]])


def send(queue, numbers, done):
    """A request with these passages, of which it misses those that are not `done`."""
    spans = [Span(Chunk((n,) * 200, f"owner-{n}"), 200 * at, 0, 200) for at, n in enumerate(numbers)]
    queue.add([span.chunk for span in spans if span.chunk not in done], ENCODE_PARAMS, spans)
    return [span.chunk for span in spans]


def test_an_engine_that_is_never_idle_encodes_what_comes_again_and_the_commonest_first():
    done, go = [], threading.Event()
    queue = background_encoder.BackgroundEncoder(lambda chunks, _: done.extend(chunks), busy=go.wait)
    for numbers in (*[[1, 2, 3]] * 4, [2, 3], [3]):
        send(queue, numbers, done)
    go.set()
    assert eventually(lambda: len(done) == 3) and [chunk.tokens[0] for chunk in done] == [3, 2, 1]
    (new,) = send(queue, [4], done)
    assert eventually(lambda: new in done), "passages have come again, so a new one is expected to"
    queue.close()


def test_an_engine_that_is_never_idle_spends_nothing_on_passages_that_seldom_return():
    done, asked = [], threading.Semaphore(0)
    queue = background_encoder.BackgroundEncoder(
        lambda chunks, _: done.extend(chunks), busy=lambda: asked.release() or True
    )
    for number in range(40):
        send(queue, [number, number + 1], done)
    for _ in range(9):
        send(queue, [100], done)
    assert eventually(lambda: done) and all(asked.acquire(timeout=10) for _ in range(6))
    assert [chunk.tokens[0] for chunk in done] == [100]
    queue.close()


def test_on_a_full_disk_a_passage_is_encoded_only_when_it_is_missed_again(open_rag, store):
    with open_rag() as rag:
        rag.precompute([A, B])
    rag = open_rag(disk_budget=sum(file.stat().st_size for file in kv_files(store)) + 100)
    queued = []
    rag._runtime.engine._background_encoder.add = lambda chunks, *_: queued.append(len(chunks))
    for passage in (C, "Yes.", C):
        rag.ask(QUESTION, passages=[A, passage], on_miss="background", max_tokens=1)
    rag.forget([B])
    rag.ask(QUESTION, passages=[A, "No."], on_miss="background", max_tokens=1)
    assert queued == [0, 0, 1, 1]
