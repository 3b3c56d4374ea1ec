"""Tool calls, JSON, several answers and the Responses API, on both engines with a scripted model."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from helpers import QUESTION, A, B, C
from qcfuse.server.service import Defaults
from qcfuse_eval.data.sample import CORPUS
from servers import ALWAYS_FUSE, eventually, served, sglang_worker
from tiny import ANSWER, save_caller

USER = {"role": "user", "content": QUESTION}
QUERY = {"type": "object", "properties": {"query": {"enum": ["dogs", "cats"]}}, "required": ["query"]}
QUERY |= {"additionalProperties": False}
SEARCH, BOOK = (
    {"type": "function", "function": {"name": name, "parameters": QUERY}} for name in ("search", "book")
)
SCRIPTED = ("search", {"query": "captain"})
FERRY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,6}$"},
        "decks": {"type": "array", "items": {"$ref": "#/$defs/deck"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "decks"],
    "additionalProperties": False,
    "$defs": {"deck": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TEXTS = [path.read_text().split("\n", 2)[2].strip()[:400] for path in sorted(CORPUS.glob("*.md"))]


def as_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "own", "schema": schema, **more}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="module")
def embedded(model, tmp_path_factory):
    with served(model, tmp_path_factory.mktemp("store"), defaults=Defaults("find"), audit_rate=1.0) as own:
        yield own


@pytest.fixture(scope="module", params=["transformers", pytest.param("sglang", marks=pytest.mark.sglang)])
def service(request, model, embedded, tmp_path_factory):
    if request.param == "transformers":
        yield embedded
        return
    with ExitStack() as stack:
        worker = stack.enter_context(
            sglang_worker(tmp_path_factory.mktemp("worker"), model=model, **ALWAYS_FUSE)
        )
        store = tmp_path_factory.mktemp("store")
        yield stack.enter_context(served(model, store, worker, defaults=Defaults("find"), audit_rate=1.0))


def client_of(service):
    return openai.OpenAI(base_url=f"{service.http.base_url}/v1", api_key="key-one", max_retries=0)


@pytest.fixture
def client(service):
    with client_of(service) as opened:
        yield opened


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def ask(*messages, cue=None, **fields):
        fields = {"max_tokens": 200, "chat_template_kwargs": {"cue": cue}, **fields}
        asked = {"model": "default", "messages": messages or [USER], "extra_body": fields}
        if request.param == "whole":
            return client.chat.completions.create(**asked)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def told(reply):
    (choice,) = reply.choices
    calls = [
        (own.function.name, json.loads(own.function.arguments)) for own in choice.message.tool_calls or ()
    ]
    return choice.message.content or "", calls, choice.finish_reason


def test_calls_come_as_calls_and_the_text_around_them_as_text(chat):
    assert told(chat(tools=[SEARCH])) == ("", [SCRIPTED], "tool_calls")
    assert told(chat(tools=[SEARCH], cue="untagged")) == ("", [SCRIPTED], "tool_calls")
    twice = chat(tools=[SEARCH], cue="twice", stop="query", logprobs=True)
    assert told(twice) == ("Let me look.", [SCRIPTED] * 2, "tool_calls")
    assert len({call.id for call in twice.choices[0].message.tool_calls}) == 2
    assert b"".join(bytes(own.bytes) for own in twice.choices[0].logprobs.content) == b"Let me look."
    one = chat(tools=[SEARCH], cue="twice", parallel_tool_calls=False)
    assert told(one) == ("Let me look.", [SCRIPTED], "tool_calls")


def test_a_call_that_is_cut_or_broken_is_never_given_as_text(chat):
    assert told(chat(tools=[SEARCH], max_tokens=2)) == ("", [], "length")
    assert told(chat(tools=[SEARCH], cue="untagged", max_tokens=1)) == ("", [], "length")
    with pytest.raises(openai.APIError, match="not well formed"):
        chat(tools=[SEARCH], cue="broken")


def test_a_loop_of_calls_ends_in_an_answer_and_none_bars_a_further_call(chat):
    messages = [USER]
    for _ in range(2):
        message = chat(*messages, tools=[SEARCH], cue="search").choices[0].message
        messages += [
            message.to_dict(),
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": A},
        ]
    assert told(chat(*messages, tools=[SEARCH])) == (ANSWER, [], "stop")
    text, calls, _ = told(chat(*messages, tools=[SEARCH], tool_choice="none", cue="search", max_tokens=3))
    assert ("<tool_call>" in text, calls) == (False, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [SEARCH, BOOK], "tool_choice": {"type": "function", "function": {"name": "book"}}},
        {"tools": [BOOK], "tool_choice": "required", "cue": "twice"},
        {"tools": [{**BOOK, "function": {**BOOK["function"], "strict": True}}]},
        {
            "tools": [SEARCH, BOOK],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [BOOK]}},
        },
    ],
)
def test_a_forced_or_strict_call_has_its_name_and_fits_its_schema(chat, service, fields):
    assert service.chat(**fields | {"cue": None}).json()["qcfuse"]["ignored"] == []
    text, ((name, arguments),), reason = told(chat(**fields))
    assert (text, name, reason) == ("", "book", "tool_calls")
    jsonschema.validate(arguments, QUERY)


def test_an_answer_fits_its_schema_with_fused_passages_and_is_audited(chat, service):
    audited = service.total("audit_tokens_total")
    for temperature in (0, 1.5):
        fields = {"documents": [A, B, C], "on_miss": "inline", "temperature": temperature}
        reply = chat(response_format=as_format(FERRY, strict=True), logprobs=True, top_logprobs=20, **fields)
        jsonschema.validate(json.loads(reply.choices[0].message.content), FERRY)
    eventually(lambda: service.total("audit_tokens_total") > audited)
    assert told(chat(response_format={"type": "json_object"}, max_tokens=4))[0].lstrip().startswith("{")
    assert told(chat(tools=[SEARCH], response_format=as_format(FERRY)))[1][0][0] == "search"


def test_a_keyword_that_is_not_enforced_is_named_or_under_strict_refused(chat, service):
    schema = {"type": "array", "maxItems": 1, "items": {"const": 1}, "uniqueItems": True}
    assert "uniqueItems" in service.chat(response_format=as_format(schema)).json()["qcfuse"]["ignored"][0]
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(response_format=as_format(schema, strict=True))


def test_several_answers_differ_and_count_their_prompt_once(chat):
    one, three = chat(max_tokens=8), chat(n=3, max_tokens=8)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in three.choices}) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens > 8) == (one.usage.prompt_tokens, True)
    greedy = chat(n=2, temperature=0, tools=[SEARCH])
    assert [len(choice.message.tool_calls) for choice in greedy.choices] == [1, 1]


def test_both_engines_sample_alike(service, embedded):
    def listed(own, **fields):
        choice = own.chat(max_tokens=24, logprobs=True, top_logprobs=1, **fields).json()["choices"][0]
        return choice["message"]["content"], [entry["logprob"] for entry in choice["logprobs"]["content"]]

    for fields in (
        {"repetition_penalty": 0.3, "frequency_penalty": 1.5, "presence_penalty": 0.5},
        {"repetition_penalty": 2, "temperature": 0.5, "top_k": 1},
        {"response_format": as_format(FERRY)},
    ):
        (text, logprobs), (other, others) = listed(service, **fields), listed(embedded, **fields)
        assert (text, logprobs) == (other, pytest.approx(others, abs=5e-3))
    # Were top-p taken of the two likeliest alone, the first would be all that is left.
    drawn = service.chat(n=32, temperature=2, top_k=2, top_p=0.4).json()["choices"]
    assert len({choice["message"]["content"] for choice in drawn}) == 2


def test_an_answer_runs_on_to_the_window_and_a_longer_prompt_has_the_code_that_clients_know(service):
    window = service.http.get("/v1/models").json()["data"][0]["max_model_len"]
    endless = {"frequency_penalty": -2, "presence_penalty": -2, "repetition_penalty": 0.1}
    reply = service.post("/v1/completions", prompt=[9] * (window - 300), **endless).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (window, "length")
    for body in ({"prompt": [9] * window}, {"prompt": "word " * 100 * window}):
        reply = service.post("/v1/completions", **body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert (
            f"This model's maximum context length is {window} tokens, so the prompt is too long" in reply.text
        )


def test_a_schema_that_fails_midway_fails_only_its_own_request(service):
    schema = {"type": "object", "properties": {f"key{number}": {"type": "null"} for number in range(1900)}}
    reply = service.chat(response_format=as_format(schema), max_tokens=20)
    assert (reply.status_code, "schema" in reply.text) == (400, True)
    assert service.chat().status_code == 200


def test_a_response_streams_its_items_as_openai_does(client):
    tools = [{"type": "function", "strict": False, **SEARCH["function"]}]
    asked = {"model": "default", "input": QUESTION, "tools": tools, "instructions": "Be brief."}
    asked["extra_body"] = {"chat_template_kwargs": {"cue": "twice"}}
    events = list(client.responses.create(**asked, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "content_part.added output_text.delta output_text.done content_part.done"
    call = "function_call_arguments.delta function_call_arguments.done"
    items = " ".join(f"output_item.added {own} output_item.done" for own in (text, call, call))
    assert [
        own.type.removeprefix("response.") for own in events
    ] == f"created in_progress {items} completed".split()
    for response in (
        events[-1].response,
        Response.model_validate(client.responses.create(**asked).to_dict()),
    ):
        assert (response.output_text, response.status, response.store) == ("Let me look.", "completed", False)
        assert [(own.name, json.loads(own.arguments)) for own in response.output[1:]] == [SCRIPTED] * 2
    with pytest.raises(openai.APIError, match="not well formed"):
        list(
            client.responses.create(
                **asked | {"extra_body": {"chat_template_kwargs": {"cue": "broken"}}}, stream=True
            )
        )


def test_a_response_takes_a_schema_passages_and_a_limit(client):
    shaped = {"format": {"type": "json_schema", "name": "ferry", "schema": FERRY, "strict": True}}
    ours = {"documents": [A, B], "on_miss": "inline"}
    response = client.responses.create(model="default", input=[USER], text=shaped, extra_body=ours)
    jsonschema.validate(json.loads(response.output_text), FERRY)
    assert response.qcfuse["stats"]["method_used"] == "qcfuse"
    cut = client.responses.create(model="default", input=QUESTION, max_output_tokens=2, top_logprobs=3)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    assert len(cut.output[0].content[0].logprobs[0].top_logprobs) == 3


def test_a_responses_items_make_the_prompt_of_the_same_chat(embedded, monkeypatch):
    call = {"name": "search", "arguments": '{"query": "dogs"}'}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        USER,
        {"type": "reasoning", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": own, **call} for own in "12"),
        *({"type": "function_call_output", "call_id": own, "output": A} for own in "12"),
    ]
    messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        USER,
        {
            "role": "assistant",
            "content": "Wait.",
            "tool_calls": [{"id": own, "function": call} for own in "12"],
        },
        *({"role": "tool", "tool_call_id": own, "content": A} for own in "12"),
    ]
    engine, prompts = embedded.service.runtime.engine, []
    generate = engine.generate
    eventually(lambda: not embedded.total("audit_waiting"))  # An earlier test's audit would be counted too.
    monkeypatch.setattr(
        engine, "generate", lambda own, trace: prompts.append(own.prompt.tokens) or generate(own, trace)
    )
    embedded.chat(messages=messages, tools=[SEARCH], context="none")
    tools = [{"type": "function", **SEARCH["function"]}]
    embedded.post("/v1/responses", input=items, instructions="Be brief.", tools=tools, context="none")
    assert prompts == prompts[:1] * 2


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search'. Only functions"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "needs a `name`"),
        ({"tools": [SEARCH, {**SEARCH, "function": {"name": "search"}}]}, "two functions"),
        ({"tools": [SEARCH], "tool_choice": BOOK}, "'book', which is not in `tools`"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": [SEARCH], "tool_choice": ["auto"]}, "`tool_choice` must be"),
        ({"tools": [{**SEARCH, "note": "x" * 600_000}]}, "may have 524,288"),
        ({"tools": [SEARCH] * 257}, "at most 256"),
        ({"response_format": {"type": "yaml"}}, "json_object"),
        ({"response_format": {"type": "json_schema"}}, "needs a `schema`"),
        ({"response_format": as_format(nested(70))}, "nested over 64"),
        ({"response_format": as_format({"type": "dict"})}, "Invalid type: dict"),
        ({"response_format": as_format({"$ref": "other.json"})}, "other.json"),
        (
            {"response_format": as_format(FERRY), "messages": [USER, {"role": "assistant", "content": "{"}]},
            "continued",
        ),
        ({"n": 129}, "128"),
        ({"input": QUESTION, "previous_response_id": "resp_1"}, "`previous_response_id`.*Nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference'"),
        ({"input": QUESTION, "truncation": "auto"}, "`truncation`"),
        ({"input": QUESTION, "text": {"verbosity": "low"}}, "`text.verbosity`"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(embedded, fields, message):
    route = "/v1/responses" if "input" in fields else "/v1/chat/completions"
    with client_of(embedded) as client, pytest.raises(openai.BadRequestError, match=message):
        body = fields if "input" in fields else {"messages": [USER], **fields}
        client.post(route.removeprefix("/v1"), body=body, cast_to=httpx.Response)


def test_a_schema_that_would_take_minutes_is_refused_while_another_tenant_is_served(embedded):
    def slow(seed):
        patterns = {f"^a{seed}_{number}x.*b$": {} for number in range(1500)}
        return embedded.chat(response_format=as_format({"type": "object", "patternProperties": patterns}))

    with ThreadPoolExecutor(4) as threads:
        flood = [threads.submit(slow, seed) for seed in range(4)]
        eventually(lambda: embedded.total("requests_in_flight") >= 4)
        assert embedded.chat("two", response_format=as_format(FERRY)).status_code == 200
        assert not all(own.done() for own in flood)
    assert all("seconds to compile" in own.result().json()["error"]["message"] for own in flood)


def test_a_model_that_cannot_call_is_refused_before_it_generates(tiny, store):
    with served(tiny(), store) as plain:
        reply = plain.chat(tools=[SEARCH], stream=True)
        assert (reply.status_code, "no place for tools" in reply.text) == (400, True)
        assert plain.total("prompt_tokens_total") == 0
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "search"}}]}
        reply = plain.chat(tools=[SEARCH], messages=[USER, call, {"role": "tool", "content": A}])
        assert reply.json()["qcfuse"]["ignored"] == ["tools"]


@pytest.mark.slow
def test_applications_finish_their_task_and_what_their_tool_returns_is_fused_when_it_comes_again(service):
    from tool_users import APPLICATIONS

    url = f"{service.http.base_url}/v1"
    for name, run in APPLICATIONS.items():
        before = service.total("chunk_hits_total")

        def reuses(name=name, run=run, before=before):
            fresh = [f"Sailing {uuid.uuid4().hex} is on time." for _ in range(3)]
            answer, cached = run(url, fresh[0], [fresh[1], *TEXTS[:2], fresh[2]])
            assert "Ysolde Brackwater" in answer or name == "langchain_function_calling"
            return service.total("chunk_hits_total") > before and cached > 100

        assert eventually(reuses), name


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_a_malformed_call_is_not_asked_for_again(embedded, route):
    sent, asked = [], {"model": "default", "extra_body": {"chat_template_kwargs": {"cue": "broken"}}}
    http = openai.DefaultHttpxClient(event_hooks={"request": [sent.append]})
    with (
        client_of(embedded).with_options(max_retries=2, http_client=http) as client,
        pytest.raises(openai.UnprocessableEntityError) as caught,
    ):
        if route == "chat":
            client.chat.completions.create(messages=[USER], tools=[SEARCH], **asked)
        else:
            client.responses.create(
                input=QUESTION, tools=[{"type": "function", **SEARCH["function"]}], **asked
            )
    assert (len(sent), caught.value.code) == (1, "malformed_tool_call")


@pytest.mark.parametrize(
    ("route", "asked"), [("chat/completions", {"messages": [USER]}), ("completions", {"prompt": A})]
)
def test_a_streams_chunks_have_their_usage_as_it_was_asked_for(embedded, route, asked):
    def usages(**options):
        reply = embedded.post(f"/v1/{route}", **asked, max_tokens=3, stream=True, stream_options=options)
        chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        assert chunks[-1]["qcfuse"]["ignored"] == []
        return [
            (own := chunk.get("usage", {"completion_tokens": "absent"})) and own["completion_tokens"]
            for chunk in chunks
        ]

    assert set(usages()) == {"absent"}
    *earlier, last = usages(include_usage=True)
    assert (set(earlier), last) == ({None}, 3)
    counts = usages(include_usage=True, continuous_usage_stats=True)
    assert (counts == sorted(counts), counts[0] < counts[-1] == 3) == (True, True)


def test_a_streams_switch_that_is_not_served_is_named(embedded):
    def ignored(**options):
        reply = embedded.post("/v1/responses", input=QUESTION, max_output_tokens=1, stream_options=options)
        return reply.json()["qcfuse"]["ignored"]

    switches = ["continuous_usage_stats", "include_obfuscation"]
    assert ignored(**dict.fromkeys(switches, True)) == [f"stream_options.{name}" for name in switches]
    assert ignored(**dict.fromkeys(switches, False)) == []
