"""Applications that nobody has rewritten, on our service and on SGLang's own server."""

import json
import os
from contextlib import ExitStack
from unittest import mock

import httpx
import openai
import pytest
from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_openai import ChatOpenAI
from llama_index.core import get_response_synthesizer
from llama_index.core.callbacks import CallbackManager, CBEventType, LlamaDebugHandler
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.llms.openai_like import OpenAILike
from transformers import AutoTokenizer

from finding.test_chats import PASSAGES, turns
from helpers import QUESTION, kv_files
from prompt.test_edits import RULE
from prompt.test_look_alikes import ASKED, STORES
from qcfuse import QCFuse
from qcfuse.store.passage_index import PassageIndex
from qcfuse_eval.bench.servers import local_service
from qcfuse_eval.data.sample import CORPUS
from servers import ALWAYS_FUSE, eventually, metric, router, sglang_worker

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("applications")]

TEXTS = [path.read_text().split("\n", 2)[2].strip()[:500] for path in sorted(CORPUS.glob("*.md"))]
MODEL = os.environ.get("QCFUSE_TEST_MODEL")
"""Name a real model to run these with the planner on."""
APPLICATIONS_TEXTS, SALTED_TEXTS, ROUTED_TEXTS = TEXTS[:15], TEXTS[15:21], TEXTS[21:26]
"""No test has passages that another has taught."""
ENVIRONMENT = {} if MODEL else ALWAYS_FUSE


@pytest.fixture(scope="module")
def model(tiny):
    return str(MODEL or tiny())


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    variables = {"QCFUSE_FIND": "1", "QCFUSE_RATIO": "0.2", **ENVIRONMENT}
    arguments = ["--enable-cache-report", "--served-model-name", "chat"]
    with sglang_worker(tmp_path_factory.mktemp("stock"), *arguments, model=model, **variables) as started:
        yield started


@pytest.fixture(scope="module")
def ours(model, tmp_path_factory):
    arguments = ["--store", tmp_path_factory.mktemp("ours"), "--model", model, "--dtype", "float32"]
    arguments += ["--context", "find", "--ratio", 0.2, "--served-name", "chat"]
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, ENVIRONMENT):
            url = stack.enter_context(local_service(arguments))
        yield url


def langchain(url, passages):
    retriever = RunnableLambda(lambda _: [Document(text) for text in passages])
    prompt = ChatPromptTemplate.from_messages(
        [("system", "Use this context:\n\n{context}"), ("human", "{input}")]
    )
    joined = retriever | (lambda documents: "\n\n".join(document.page_content for document in documents))
    llm = ChatOpenAI(base_url=f"{url}/v1", api_key="none", model="chat", max_tokens=2)
    reply = ({"context": joined, "input": RunnablePassthrough()} | prompt | llm).invoke(QUESTION)
    return reply.usage_metadata["input_token_details"].get("cache_read", 0)


def llamaindex(url, passages):
    llm = OpenAILike(api_base=f"{url}/v1", api_key="none", model="chat", is_chat_model=True, max_tokens=2)
    synthesizer = get_response_synthesizer(
        llm, callback_manager=CallbackManager([seen := LlamaDebugHandler()])
    )
    llm.callback_manager = synthesizer.callback_manager
    synthesizer.synthesize(QUESTION, [NodeWithScore(node=TextNode(text=text)) for text in passages])
    ((_, end),) = seen.get_event_pairs(CBEventType.LLM)
    return cached(end.payload["response"].raw)


def tool_result(url, passages, **more):
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps(passages)},
    ]
    return cached(client(url).chat.completions.create(model="chat", messages=messages, max_tokens=2, **more))


def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def cached(reply):
    details = reply.usage.prompt_tokens_details
    return details.cached_tokens if details else 0


def pasted(passages):
    return "".join(f"[{n}] {text}\n" for n, text in enumerate(passages, 1)) + QUESTION


def learn(ask, model, passages):
    """Show `ask` the passages twice, and give a third order with the least reuse that is enough."""
    ask(passages), ask(passages[::-1])
    tokens = sum(map(len, AutoTokenizer.from_pretrained(model)(passages)["input_ids"]))
    return passages[2:] + passages[:2], 0.7 * tokens


def until_quiet(store, least=0):
    """Asking again would put the answer in the prefix cache, so wait for the files instead."""
    counts = []

    def settled():
        counts.append(len(kv_files(store)))
        recent = set(counts[-(60 if MODEL else 15) :])
        return len(counts) > (100 if MODEL else 20) and len(recent) == 1 and counts[-1] >= least

    eventually(settled, 300)


APPLICATIONS = [langchain, llamaindex, tool_result]


@pytest.mark.parametrize("application", APPLICATIONS)
@pytest.mark.parametrize("server", ["ours", "stock"])
def test_passages_seen_twice_are_reused(application, server, request, model, tmp_path_factory):
    started = request.getfixturevalue(server)
    url = started if server == "ours" else started.url
    texts = APPLICATIONS_TEXTS[APPLICATIONS.index(application) :: len(APPLICATIONS)]
    order, enough = learn(lambda passages: application(url, passages), model, texts)
    until_quiet(tmp_path_factory.getbasetemp() / f"{server}0")
    reused = application(url, order)
    print(f"Reused {0.7 * reused / enough:.0%} of the passages' tokens.")
    assert reused >= enough
    assert server == "stock" or 0 < metric(url, "found_tokens_total") < metric(url, "prompt_tokens_total")


@pytest.fixture(scope="module")
def known(stock, model):
    """Passages that the server has learned under one salt, and the least reuse that is enough."""

    def ask(passages):
        client(stock.url).completions.create(
            model="chat", prompt=pasted(passages), max_tokens=1, extra_body=SALT
        )

    learned = learn(ask, model, SALTED_TEXTS)
    until_quiet(stock.store)
    return learned


SALT = {"cache_salt": "one"}


def starting_at(known, first):
    return pasted(known[0][first:] + known[0][:first])


def test_a_request_with_a_json_schema_is_fused_and_valid(stock, known):
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    schema["additionalProperties"] = False
    stock.batches.clear()
    reply = client(stock.url).chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": starting_at(known, 0)}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        max_tokens=200,
        temperature=0,
        extra_body=SALT,
    )
    assert json.loads(reply.choices[0].message.content) in ({"sure": True}, {"sure": False})
    assert cached(reply) >= known[1]
    assert any(batch.fused for batch in stock.batches.prefills())


def test_the_responses_route_and_streams_are_fused(stock, known):
    api = client(stock.url)
    reply = api.responses.create(
        model="chat", input=starting_at(known, 1), max_output_tokens=16, extra_body=SALT
    )
    assert reply.usage.input_tokens_details.cached_tokens >= known[1]
    options = {"max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}, "extra_body": SALT}
    *_, last = api.completions.create(model="chat", prompt=starting_at(known, 2), **options)
    assert cached(last) >= known[1]


def test_sglangs_own_server_keeps_look_alikes_edits_and_chats_right(model, tmp_path):
    """With its default ratio, which the other tests' server has not."""

    def ask(messages, **salt):
        """The prompt's tokens that ran, and those that did not."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        reply = api.chat.completions.create(model="chat", messages=messages, max_tokens=2, extra_body=salt)
        return reply.usage.prompt_tokens - cached(reply), cached(reply)

    with QCFuse(model, store := tmp_path / "own", device="cpu", dtype="float32") as rag:
        rag.precompute([*STORES, RULE, *PASSAGES])
    arguments = ["--enable-cache-report", "--served-model-name", "chat"]
    with sglang_worker(store, *arguments, model=model, QCFUSE_FIND="1", **ENVIRONMENT) as own:
        api = client(own.url)
        whole, edited = (ask(f"{n}\n{RULE.replace('150', n)}\n{QUESTION}")[1] for n in ("150", "450"))
        assert 10 < edited < 0.6 * whole
        assert ask("\n".join([*STORES, "Which store has the highest door code?"]))[1] < 10
        assert ask("\n".join([*STORES[::-1], ASKED]))[1] > 50
        # Under a salt nothing is known, so that side has the radix cache alone.
        ran = [(ask(messages)[0], ask(messages, cache_salt="off")[0]) for messages in turns("history")]
        assert all(ours <= theirs for ours, theirs in ran)
        assert sum(ours for ours, _ in ran) < 0.9 * sum(theirs for _, theirs in ran)


@pytest.fixture(scope="module")
def forgetful(model, tmp_path_factory):
    """A server of its own, since the others' passages must stay."""
    store = tmp_path_factory.mktemp("forgetful")
    with sglang_worker(store, model=model, QCFUSE_FIND="1", **ENVIRONMENT) as started:
        yield started


@pytest.mark.parametrize("given", ["--all", "cooperative"])
def test_after_a_removal_the_radix_cache_serves_no_earlier_prompt(forgetful, cli, given):
    def hits():
        """Of a plain request, one with a salt, and one that is never fused."""
        ways = enumerate([{}, SALT, {"return_logprob": True, "logprob_start_len": 50}])
        replies = (forgetful.generate(None, 1, text=f"{n} {given} {RULE}", **more) for n, more in ways)
        return [reply["meta_info"]["cached_tokens"] > 30 for reply in replies]

    assert (hits(), hits()) == ([False] * 3, [True] * 3)
    assert cli("store", "forget", given, "--store", forgetful.store)[0] == 0
    assert (hits(), hits()) == ([False] * 3, [True] * 3)


def test_another_salt_gets_no_hit(stock, known):
    for salt in ({"cache_salt": "two"}, {}, {**SALT, "extra_key": "other"}):
        reply = client(stock.url).completions.create(
            model="chat", prompt=starting_at(known, 3), max_tokens=1, extra_body=salt
        )
        assert cached(reply) == 0


def test_a_request_for_the_prompts_logprobs_runs_as_it_would_without_us(stock, known):
    def scored(salt):
        body = {
            "text": starting_at(known, 3),
            "return_logprob": True,
            "logprob_start_len": 0,
            "cache_salt": salt,
        }
        body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
        meta = httpx.post(f"{stock.url}/generate", json=body, timeout=120).json()["meta_info"]
        return [row[0] for row in meta["input_token_logprobs"][1:]]

    assert scored("one") == pytest.approx(scored("nobody"), abs=1e-3)


def routed(url, route, text, salt):
    """The cached tokens of one request."""
    if route == "generate":
        body = {"text": text, "cache_salt": salt, "sampling_params": {"max_new_tokens": 1}}
        return httpx.post(f"{url}/generate", json=body, timeout=120).json()["meta_info"]["cached_tokens"]
    if route == "responses":
        body = {"model": "chat", "input": text, "cache_salt": salt, "max_output_tokens": 16, "stream": False}
        reply = httpx.post(f"{url}/v1/responses", json=body, timeout=120)
        assert reply.is_success, reply.text
        usage = reply.json()["usage"]
        return (usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}).get(
            "cached_tokens", 0
        )
    messages, extra = [{"role": "user", "content": text}], {"cache_salt": salt}
    return cached(
        client(url).chat.completions.create(model="chat", messages=messages, max_tokens=1, extra_body=extra)
    )


def test_behind_a_router_that_drops_salts_nothing_is_learned_or_shared(stock, known):
    before = len(PassageIndex(stock.store / "passages").learned())
    with router(stock) as url:
        reply = client(url).completions.create(
            model="chat", prompt=starting_at(known, 4), max_tokens=1, extra_body=SALT
        )
        assert cached(reply) >= known[1], "a completion keeps its salt"
        for route in ("chat", "generate", "responses"):
            for salt, steps in (("one", 0), ("one", 1), ("two", 2)):
                order = [*ROUTED_TEXTS[steps:], *ROUTED_TEXTS[:steps]]
                assert routed(url, route, f"{route} {steps}\n{pasted(order)}", salt) < 60
    until_quiet(stock.store)
    assert len(PassageIndex(stock.store / "passages").learned()) == before


def test_behind_smg_salts_hold(stock, model):
    with router(stock, program=("smg.launch_router",)) as url:
        order, enough = learn(lambda own: routed(url, "chat", pasted(own), "one"), model, ROUTED_TEXTS)
        until_quiet(stock.store)
        for route in ("chat", "generate"):
            hits = [routed(url, route, f"{route}\n{pasted(order)}", salt) for salt in ("two", "one")]
            assert hits[0] < 60 < enough <= hits[1]
