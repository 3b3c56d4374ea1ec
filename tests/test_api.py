import weakref
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from types import SimpleNamespace

import pytest

from helpers import QUESTION, SMALL_MODEL, A, B, C, assert_same_distribution, stock_model, stock_tokens
from qcfuse import Passage, QCFuseError, RequestError
from qcfuse_demo import CORPUS


def test_a_stream_gives_the_answer_in_pieces(rag):
    stream = rag.stream(QUESTION, passages=[A, B], max_tokens=30)
    assert stream.answer is None
    pieces = list(stream)
    answer = rag.ask(QUESTION, passages=[A, B], max_tokens=30)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.answer.text == answer.text
    assert answer.text == rag._runtime.prompts.tokenizer.decode(answer.token_ids)
    assert (len(answer.token_ids), answer.finish_reason, answer.top_logprobs) == (30, "length", [])
    assert answer.stats.decode_tokens_per_s > 0


def test_streams_interleave_and_can_be_dropped(rag):
    expected = [rag.ask(QUESTION, passages=[p], max_tokens=9).text for p in (A, B)]
    dropped, *streams = (rag.stream(QUESTION, passages=[p], max_tokens=9) for p in (C, A, B))
    firsts = [next(stream) for stream in streams]
    dropped.close()
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == expected
    assert (list(dropped), dropped.answer) == ([], None)


def test_ttft_leaves_nothing_out(rag):
    started = perf_counter()
    stream = rag.stream(QUESTION, passages=[A, B, C] * 9, max_tokens=1)
    elapsed_ms = (perf_counter() - started) * 1000
    list(stream)
    stats = stream.answer.stats
    assert "encode" in stats.phases_ms
    assert stats.ttft_ms == pytest.approx(sum(stats.phases_ms.values()))
    assert 0.5 * elapsed_ms < stats.ttft_ms <= elapsed_ms


def test_passages_come_as_strings_mappings_or_objects(rag):
    passages = [A, {"text": B, "id": 7, "metadata": {"page": 2}}, SimpleNamespace(text=C), Passage(A, "Tern")]
    sources = rag.ask(QUESTION, passages=iter(passages), max_tokens=1).sources
    assert [source.text for source in sources] == [A, B, C, A]
    assert (sources[1].id, sources[1].metadata, sources[3].title) == (7, {"page": 2}, "Tern")


def test_no_passages_is_plain_chat_and_says_so(rag, tiny):
    answer = rag.ask([{"role": "user", "content": QUESTION}], passages=[], max_tokens=5)
    assert answer.token_ids == stock_tokens(stock_model(tiny()), answer.prompt_token_ids, 5)
    assert (answer.stats.method_used, answer.stats.context_tokens) == ("full", 0)
    assert "no passages" in answer.stats.fallback_reason


def test_temperature_samples(rag):
    assert len({rag.ask(QUESTION, passages=[A], max_tokens=8, temperature=2).text for _ in range(3)}) == 3


def test_threads_share_one_object(rag):
    def ask(passages):
        return rag.ask(QUESTION, passages=passages, max_tokens=5, top_logprobs=2)

    requests = [[A, B], [C], [B, C, A], [A, A]] * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, requests))
    for answer, passages in zip(together, requests, strict=True):
        assert_same_distribution(answer, ask(passages))


@pytest.mark.parametrize(
    ("question", "options", "message"),
    [
        ("  ", {}, "question is empty"),
        ([], {}, "chat messages"),
        ([{"role": "assistant", "content": "Hi"}], {}, "last message"),
        ([{"role": "wizard", "content": "Hi"}], {}, "Message 1"),
        ("\ud800", {}, "not valid Unicode"),
        (QUESTION, {"passages": None}, "no documents"),
        (QUESTION, {"passages": A}, "must be a list"),
        (QUESTION, {"passages": [A, {"body": B}]}, "Passage 2 has no text"),
        (QUESTION, {"passages": [A * 200]}, "context window"),
        (QUESTION, {"passages": [A * 3000]}, "characters, far more"),
        (QUESTION, {"ratio": 1.5}, "ratio is 1.5"),
        (QUESTION, {"ratio": float("nan")}, "ratio is nan"),
        (QUESTION, {"max_tokens": 0}, "max_tokens"),
        (QUESTION, {"top_k": 2.5}, "top_k"),
        (QUESTION, {"temperature": -1}, "temperature"),
        (QUESTION, {"on_miss": "later"}, "on_miss"),
        (QUESTION, {"tenant": ""}, "tenant"),
        (QUESTION, {"chat_template_kwargs": {"tokenize": True}}, "tokenize"),
    ],
)
def test_a_bad_request_is_named_by_the_call(rag, question, options, message):
    with pytest.raises(RequestError, match=message):
        rag.stream(question, **{"passages": [A], **options})


@pytest.mark.parametrize(
    "option",
    [
        {"engine": "steam"},
        {"device": "tpu"},
        {"dtype": "int3"},
        {"kv_dtype": "int3"},
        {"disk_budget": "lots"},
    ],
)
def test_a_bad_setting_is_named_and_not_remembered(open_rag, store, option):
    with pytest.raises(QCFuseError, match=next(iter(option.values()))):
        open_rag(**option)
    assert not store.exists()


def test_unknown_options_and_closed_objects_are_refused(rag):
    with pytest.raises(TypeError, match="ration"):
        rag.ask(QUESTION, passages=[A], ration=0.5)
    rag.close()
    with pytest.raises(QCFuseError, match="closed"):
        rag.ask(QUESTION, passages=[A])


def test_closing_frees_the_model_at_once(rag):
    rag.ask(QUESTION, passages=[A], max_tokens=2)
    model = weakref.ref(rag._runtime.engine.model)
    rag.close()
    assert model() is None


@pytest.mark.slow
def test_a_real_model_answers_from_the_sample_corpus(open_rag):
    rag = open_rag(SMALL_MODEL)
    rag.add(CORPUS, precompute=False)
    question = "Who owns the Nettlecombe Oven Bakery?"
    answer = rag.ask(question, top_k=3, max_tokens=24)
    assert "Philippa Garrowdene" in answer.text
    assert answer.stats.reused_tokens > 2 * answer.stats.recomputed_tokens
    exact = rag.ask(question, top_k=3, max_tokens=8, ratio=1)
    assert exact.token_ids == stock_tokens(stock_model(SMALL_MODEL), exact.prompt_token_ids, 8)
