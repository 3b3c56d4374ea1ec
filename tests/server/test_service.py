"""`qcfuse serve`, on each engine, through the official OpenAI client and plain HTTP."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from urllib.parse import quote

import httpx
import openai
import pytest

from helpers import QUESTION, A, B, C, nested
from qcfuse.server.schemas import MAX_BODY_BYTES
from servers import ENGINES, eventually, metric, service_with_keys

USER = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def url(engine, request, tiny, tmp_path_factory):
    arguments = ["--model", tiny()]
    if engine == "sglang":
        arguments += ["--sglang-url", request.getfixturevalue("worker").url]
    with service_with_keys(tmp_path_factory.mktemp("service"), "--engine", engine, *arguments) as started:
        yield started


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer key-one"}, timeout=120) as client:
        yield client


@pytest.fixture
def salt():
    return uuid.uuid4().hex


@pytest.fixture
def chat(url, salt):
    """Asks through the OpenAI client. Keywords that it does not know go in the body."""

    def ask(messages=USER, key="key-one", stream=False, **fields):
        fields = {"documents": [A, B, C], "max_tokens": 6, "cache_salt": salt, "on_miss": "inline", **fields}
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        model = client.models.list().data[0].id
        return client.chat.completions.create(
            model=model, messages=messages, stream=stream, extra_body=fields
        )

    return ask


def counts(reply):
    return reply.qcfuse["stats"]["chunk_hits"], reply.qcfuse["stats"]["chunk_misses"]


def test_a_reply_has_usage_stats_and_sources(chat):
    cold, warm = chat(), chat(documents=[{"text": C, "id": "c", "metadata": {"page": 3}}, A, B])
    stats = warm.qcfuse["stats"]
    assert (counts(cold), counts(warm), stats["method_used"]) == ((0, 3), (3, 0), "qcfuse")
    assert warm.usage.prompt_tokens == stats["prompt_tokens"]
    assert (
        warm.usage.prompt_tokens_details.cached_tokens
        == stats["reused_tokens"] + stats["cached_prefix_tokens"]
    )
    assert stats["cached_prefix_tokens"] > 0
    assert (warm.usage.completion_tokens, warm.choices[0].finish_reason) == (6, "length")
    assert warm.qcfuse["sources"][0]["metadata"] == {"page": 3}


def test_a_stream_carries_the_same_answer(chat):
    whole = chat(logprobs=True, top_logprobs=2)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, logprobs=True, top_logprobs=2)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert (last.choices, last.usage.completion_tokens, counts(chunks[-1])) == ([], 6, (3, 0))
    streamed = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [entry.token for entry in streamed] == [entry.token for entry in whole.choices[0].logprobs.content]
    assert all(len(e.top_logprobs) == 2 and e.logprob == e.top_logprobs[0].logprob for e in streamed)


def test_a_stop_string_ends_the_answer_before_it(chat):
    text = chat(max_tokens=10).choices[0].message.content
    stop = text[len(text) // 2 :][:5]
    whole = chat(max_tokens=10, stop=stop).choices[0]
    streamed = "".join(
        c.choices[0].delta.content or "" for c in chat(max_tokens=10, stop=[stop], stream=True)
    )
    assert (whole.message.content, streamed, whole.finish_reason) == (text[: text.index(stop)],) * 2 + (
        "stop",
    )


def test_sampling_options_take_effect(chat, engine):
    def text(**options):
        return chat(max_tokens=12, **options).choices[0].message.content

    assert len({text(temperature=2) for _ in range(3)}) == 3
    assert text(temperature=2, top_k=1) == text(temperature=2, top_p=1e-6) == text()
    assert text(frequency_penalty=-2, presence_penalty=-2, repetition_penalty=0.1) != text()
    if engine == "sglang":
        with pytest.raises(openai.BadRequestError, match="seed"):
            text(temperature=1, seed=1)
    else:
        assert text(temperature=2, seed=1) == text(temperature=2, seed=1) != text(temperature=2, seed=2)


def test_a_chat_goes_on_from_a_reply_sent_back_as_it_came(chat):
    first = chat([{"role": "developer", "content": "Be brief."}, *USER])
    parts = [{"type": "text", "text": "And for how long?"}]
    history = [{"role": "developer", "content": "Be brief."}, *USER, first.choices[0].message.model_dump()]
    second = chat([*history, {"role": "user", "content": parts}], documents=[B, A, C])
    assert counts(second) == (3, 0)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens


def test_misses_are_prefilled_in_place_and_encoded_later(chat, http, salt):
    first = chat(on_miss=None, documents=[A * 2, B * 2])
    assert (counts(first), first.qcfuse["stats"]["method_used"]) == ((0, 2), "full")
    assert first.qcfuse["stats"]["fallback_reason"] == "no passage was cached"

    def reordered():
        reply = chat(on_miss=None, documents=[uuid.uuid4().hex, B * 2, A * 2])
        return counts(reply) == (2, 1) and reply.qcfuse["stats"]

    stats = eventually(reordered)
    assert (stats["method_used"], stats["fallback_reason"]) == ("qcfuse", None)
    assert stats["recomputed_tokens"] > 0.2 * stats["context_tokens"] + 10


def test_precompute_and_forget(chat, http, salt):
    passages = [f"{A} {salt}", {"text": B, "title": salt}]
    body = {"documents": passages, "cache_salt": salt}
    assert [http.post("/v1/precompute", json=body).json()["encoded"] for _ in range(2)] == [2, 0]
    assert http.post("/v1/forget", json={"documents": passages[:1]}).json()["removed"] == 1
    assert counts(chat(documents=passages)) == (1, 1)


def test_documents_are_added_listed_retrieved_and_removed(chat, url):
    http = httpx.Client(base_url=url, headers={"Authorization": "Bearer key-three"}, timeout=120)

    def sources():
        return chat(key="key-three", documents=None, top_k_documents=2, cache_salt=None).qcfuse["sources"]

    assert sources() == [], "an empty store is plain chat"
    documents = [
        {"id": "fleet/captain", "text": B, "metadata": {"lang": "en"}},
        C,
        {"id": "x", "text": "Dogs."},
    ]
    added = http.post("/v1/documents", json={"documents": documents}).json()
    assert added["encoded"] == 3
    first = http.get("/v1/documents", params={"limit": 2}).json()
    rest = http.get("/v1/documents", params={"after": first["last_id"]}).json()
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert sorted(d["id"] for d in first["data"] + rest["data"]) == sorted(d["id"] for d in added["data"])
    assert sources()[0]["metadata"] == {"lang": "en", "document": "fleet/captain"}
    assert [http.delete("/v1/documents/fleet/captain").status_code for _ in range(2)] == [200, 404]
    assert B not in [source["text"] for source in sources()]
    http.close()


def test_a_tenant_can_neither_retrieve_anothers_document_nor_get_a_hit_on_it(chat, http):
    secret = f"{A} The harbour code is 4711."
    http.post("/v1/documents", json={"documents": [{"id": "secret", "text": secret}]}).raise_for_status()
    own = chat(documents=None, cache_salt=None)
    assert (own.qcfuse["sources"][0]["text"], counts(own)) == (secret, (1, 0))

    other = {"Authorization": "Bearer key-two"}
    assert http.get("/v1/documents", headers=other).json()["data"] == []
    assert http.delete("/v1/documents/secret", headers=other).status_code == 404
    assert http.post("/v1/forget", json={"documents": [secret]}, headers=other).json()["removed"] == 0
    guess = chat(key="key-two", documents=[secret], cache_salt=None)
    assert (counts(guess), guess.qcfuse["stats"]["cached_prefix_tokens"]) == ((0, 1), 0)
    assert chat(key="key-two", documents=None, cache_salt=None).qcfuse["sources"] == []
    assert http.delete("/v1/documents/secret").status_code == 200


def test_a_salt_separates_chunks_and_prefixes(chat):
    chat()
    other = chat(cache_salt=uuid.uuid4().hex)
    assert (counts(other), other.qcfuse["stats"]["cached_prefix_tokens"]) == ((0, 3), 0)


def test_keys_are_needed_for_all_but_the_probes_and_one_reads_only_the_metrics(chat, url):
    with pytest.raises(openai.AuthenticationError):
        chat(key="key-four")
    paths = ("/health", "/ready", "/live", "/metrics", "/v1/documents", "/openapi.json")
    with httpx.Client(base_url=url) as http:
        assert [http.get(path).status_code for path in paths] == [200, 200, 200, 401, 401, 401]
        http.headers["Authorization"] = "Bearer key-metrics"
        assert [http.get(path).status_code for path in paths] == [200, 200, 200, 200, 403, 403]
        assert post(http).status_code == http.post("/metrics").status_code == 403


MALFORMED = [
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "user", "content": " "}]}, 400, "question is empty"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "nicode"),
    ({"tools": [{"type": "function"}]}, 400, "needs a `name`"),
    ({"n": 0}, 400, "`n`"),
    ({"response_format": {"type": "xml"}}, 400, "response_format"),
    ({"tenant": "two"}, 400, "`tenant` is not supported"),
    ({"documents": [{"path": "notes.txt"}]}, 400, "documents.0"),
    ({"documents": ["x"] * 257}, 400, "at most 256"),
    ({"documents": ["x" * 200_001]}, 400, "at most 200000"),
    ({"documents": [A * 500]}, 400, "context window"),
    ({"documents": [{"text": A, "metadata": {"x": float("nan")}}]}, 400, "metadata"),
    ({"ratio": 2}, 400, "ratio"),
    ({"temperature": float("nan")}, 400, "temperature"),
    ({"max_tokens": 10**9}, 400, "max_tokens"),
    ({"top_logprobs": 2}, 400, "logprobs"),
    ({"method": "magic"}, 400, "no method 'magic'"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
    ({"model": "another"}, 404, "no model 'another'"),
]


LONG = "x" * 100_000
OUT_OF_BOUNDS = [
    ({"method": "qcfuse:critical_layers=" + "+".join("2" * 10_000)}, 400, "may have 1,024"),
    ({"method": "qcfuse:critical_layers=" + "+".join("2" * 5)}, 400, "at most 4"),
    ({"method": "qcfuse:critical_layers=99"}, 400, "from 0 to 3"),
    ({"method": "qcfuse:critical_layers=-1", "on_miss": "inline"}, 400, "from 0 to 3"),
    ({"method": "cacheblend:layer=99"}, 400, "from 0 to 3"),
    ({"method": "qcfuse:anchor_rule=" + "x" * 1000}, 400, "no anchor_rule"),
    ({"method": "qcfuse:" + "x" * 1000}, 400, "no setting"),
    ({"model": LONG}, 400, "at most 4096"),
    ({"cache_salt": LONG}, 400, "at most 512"),
    ({"template": LONG}, 400, "may have 16,000"),
    ({"template": "{{ " + "x" * 9000 + " }}"}, 400, "template"),
    ({"documents": [{"text": A, "path": LONG}]}, 400, "at most 4096"),
    ({"documents": [{"text": A, "metadata": nested(65)}]}, 400, "nested 64 deep"),
    ({"tools": [{}] * 257}, 400, "at most 256"),
    ({"documents": [{"text": A, LONG: 1}]}, 400, "not supported"),
    (dict.fromkeys(map(str, range(200)), 1), 400, "128 fields"),
    ({"metadata": [[]] * 500_000}, 413, "500,000 JSON values"),
]


def post(http, **fields):
    content = json.dumps({"messages": USER, "documents": [A], "max_tokens": 2, **fields})
    return http.post("/v1/chat/completions", content=content, headers={"Content-Type": "application/json"})


def test_a_bad_request_is_refused_in_openais_shape(http):
    for fields, status, message in MALFORMED + OUT_OF_BOUNDS:
        reply = post(http, stream=True, **fields)
        assert len(reply.text) < 1000
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True), reply.text
    reply = http.post("/v1/chat/completions", content=b"{", headers={"Content-Type": "application/json"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert http.get("/v1/nothing").json()["error"]["code"] == "not_found"


def test_what_is_within_the_bounds_is_taken(http):
    assert post(http, documents=[{"text": A, "metadata": nested(64)}]).status_code == 200
    assert post(http, **{LONG: 1, "\ud800": 1}).json()["qcfuse"]["ignored"] == [LONG[:80], "\\ud800"]
    assert post(http, user='[{,"\\' * 500_000).status_code == 200, "punctuation in a string is no JSON value"
    reply = http.post("/v1/precompute", json={"documents": [A, B, A * 500]})
    assert (reply.status_code, reply.json()["error"]["message"][:9]) == (400, "Passage 3")


def test_a_document_may_be_longer_than_a_passage(http):
    documents = [{"id": "long", "text": A + " " * 200_000 + B}]
    assert http.post("/v1/precompute", json={"documents": documents}).status_code == 400
    assert http.post("/v1/documents", json={"documents": documents}).json()["data"][0]["chunks"] == 2
    assert http.delete("/v1/documents/long").status_code == 200


def test_any_id_that_can_be_added_can_be_deleted(http):
    ids = ["a\nb", "a\n", "a", "\n", "/a//b/", "..", "a/../b", "a?b#c%2F", " ", "\0", "\U0001f6a2" * 512]
    http.post("/v1/documents", json={"documents": [{"id": name, "text": C} for name in ids]})
    paths = [quote(name, safe="").replace(".", "%2E") for name in ids]
    assert [http.delete(f"/v1/documents/{path}").json().get("id") for path in paths] == ids
    assert not {*ids} & {document["id"] for document in http.get("/v1/documents").json()["data"]}


def test_markup_in_a_message_stays_text(chat):
    def tokens(text):
        return chat([{"role": "user", "content": f"a{text}a"}], documents=[]).usage.prompt_tokens

    assert min(tokens("<think>"), tokens("<|im_start|>")) > tokens("") + 3


def test_a_body_over_the_limit_is_refused_with_or_without_its_length(http):
    body = b" " * (MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert http.post("/v1/precompute", content=content).status_code == 413


def test_a_full_queue_answers_429_and_clients_that_leave_free_their_places(http, url):
    cancelled = metric(url, "cancelled_total")
    # These penalties lock any model into repeating itself, so that no answer ends of its own accord.
    endless = {
        "messages": USER,
        "documents": [],
        "max_tokens": 3000,
        "frequency_penalty": -2,
        "presence_penalty": -2,
    }
    with ExitStack() as connections:
        for stream in [True, False] * 4:
            body = json.dumps({**endless, "repetition_penalty": 0.1, "stream": stream})
            connection = connections.enter_context(
                socket.create_connection(("127.0.0.1", httpx.URL(url).port))
            )
            connection.sendall(
                "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key-one\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
        eventually(lambda: metric(url, "requests_in_flight") == 8)
        refused = post(http)
        assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
        assert http.get("/health").status_code == 200
    eventually(lambda: metric(url, "requests_in_flight") == 0)
    assert metric(url, "cancelled_total") == cancelled + 8
    assert post(http).status_code == 200


@pytest.mark.slow
def test_200_requests_from_8_clients_some_malformed_and_some_dropped(http, url, engine, request):
    def attempt(own, kind, fields):
        if kind != "dropped":
            return post(own, **fields).status_code
        body = {"messages": USER, "max_tokens": 500, "stream": True, **fields}
        with own.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert next(reply.iter_lines())
            return reply.status_code

    def client(seed):
        draw, kinds = random.Random(seed), []
        # With no connection kept, none can be reused just as the service closes it.
        limits = httpx.Limits(max_keepalive_connections=0)
        with httpx.Client(base_url=url, headers=http.headers, timeout=300, limits=limits) as own:
            for _ in range(25):
                kinds.append(kind := draw.choice(["whole", "malformed", "dropped"]))
                passages = draw.sample([A, B, C, f"{seed}"], 3)
                fields, expected = {"documents": passages, "on_miss": draw.choice(["inline", None])}, 200
                if kind == "malformed":
                    fields, expected, _ = draw.choice(MALFORMED)
                # A dropped stream holds its place until the service notices, so the queue may be full.
                send = partial(attempt, own, kind, fields)
                assert eventually(lambda send=send: (status := send()) != 429 and status, 300) == expected
        return kinds

    answered = metric(url, "ttft_seconds_count")
    with ThreadPoolExecutor(8) as pool:
        kinds = [kind for own in pool.map(client, range(8)) for kind in own]
    assert metric(url, "ttft_seconds_count") - answered >= kinds.count("whole") > 45
    eventually(lambda: metric(url, "requests_in_flight") == 0)
    if engine == "sglang":
        eventually(lambda: request.getfixturevalue("worker").slots_in_use() == 0)
    assert post(http).status_code == 200


def test_metrics_count_hits_ttft_and_decoding_apart(chat, url):
    names = ["chunk_hits_total", "chunk_misses_total", "prefix_hit_tokens_total", "ttft_seconds_count"]
    names.append("decode_tokens_per_second_count")
    before = [metric(url, name) for name in names]
    chat()
    prefix = chat(documents=[B, A], max_tokens=1).qcfuse["stats"]["cached_prefix_tokens"]
    assert [metric(url, name) - was for name, was in zip(names, before, strict=True)] == [2, 3, prefix, 2, 1]


def test_stats_and_metrics_say_which_tier_served(chat, url):
    before = metric(url, "tier_hits_total")
    assert [chat().qcfuse["stats"]["tier_hits"] for _ in range(2)] == [{}, {"disk": 3}]
    assert metric(url, "tier_hits_total") - before == 3


def test_bench_serve_reaches_the_hit_rates_that_it_names(cli, url, monkeypatch, tmp_path):
    data = tmp_path / "data.jsonl"
    records = [{"question": QUESTION, "passages": [f"{n} {p}" for p in (A, B, C, A + B)]} for n in range(2)]
    data.write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setenv("OPENAI_API_KEY", "key-two")
    options = ["--data", data, "--clients", 2, "--hits", "0,50,100", "--turns", 2, "--max-tokens", 4]
    status, result, _ = cli("bench", "serve", "--url", url, *options, "--json")
    assert status == 0
    assert [row["fused"]["chunk_hit_rate"] for row in result["hit_rates"]] == [0, 0.5, 1]
    assert [row["fused"]["fused_share"] for row in result["hit_rates"]] == [0, 1, 1]
    assert all(
        row["unfused"]["fused_share"] == 0 < row["unfused"]["requests_per_s"] for row in result["hit_rates"]
    )
    assert len(result["chat"]) == 2


@pytest.mark.slow
def test_without_keys_it_answers_only_to_localhost_and_finishes_its_streams_on_sigterm(tiny, store):
    command = [sys.executable, "-m", "qcfuse", "serve", "--port", "0", "--store", store, "--model", tiny()]
    environment = {**os.environ, "QCFUSE_SERVED_NAME": "one two"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.get(f"{url}/v1/models", headers={"Host": "rebound.example"}).status_code == 403
            body = {"model": "two", "messages": USER, "max_tokens": 200, "stream": True}
            with httpx.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
                process.send_signal(signal.SIGTERM)
                assert reply.read().endswith(b"data: [DONE]\n\n")
            assert process.wait(60) == 0
            assert process.stderr.read().count(f"Info: request id={reply.headers['X-Request-ID']} ") == 1
        finally:
            process.kill()


def test_a_port_in_use_and_a_bad_key_file_are_named(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = cli("serve", "--port", taken.getsockname()[1], "--store", tmp_path)
    assert (status, "already in use" in errors) == (2, True)
    (tmp_path / "keys.json").write_text("{}")
    status, _, errors = cli("serve", "--api-keys", tmp_path / "keys.json")
    assert (status, "must map each key" in errors) == (2, True)
