"""What ordinary clients send, through the official OpenAI client to a service in this process."""

import json
import uuid
from contextlib import closing

import httpx
import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from helpers import QUESTION, A, B, C
from qcfuse import RequestError
from qcfuse.config import Settings
from qcfuse.outputs import TokenOutput
from qcfuse.prompt.detokenizer import Detokenizer, token_bytes
from qcfuse.runtime import Runtime
from qcfuse.server.app import create_app
from qcfuse.server.chat_reply import Logprobs
from qcfuse.server.service import Defaults, Service, Workers
from qcfuse.store.folder import StoreFolder
from servers import serving
from tiny import save_model

WITH_TOOLS = """
{%- if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}
{{ m.content.split('</think>')[-1].lstrip() if m.role == 'assistant' else m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>\n{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant {{ mood }}
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, name="search"):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return said("assistant", "", tool_calls=[call])


USER = said("user", QUESTION)
RESULT = said("tool", f"{A}\n\n{B}", tool_call_id="call_1")
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("with-tools"), "qwen3")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = WITH_TOOLS
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def service(folder, tmp_path_factory):
    store, settings = StoreFolder(tmp_path_factory.mktemp("store")), Settings(str(folder), "float32")
    names = ["gpt-4o", "acme/chat"]
    with closing(Service.start(lambda: Runtime.open(store, settings), Workers(2), names=names)) as opened:
        yield opened


@pytest.fixture(scope="module")
def http(service):
    with (
        serving(create_app(service, {}, 8, local=True)) as url,
        httpx.Client(base_url=url, timeout=120) as own,
    ):
        yield own


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture
def asked(service, monkeypatch):
    """The requests that reach the engine."""
    requests, generate = [], service.runtime.engine.generate
    monkeypatch.setattr(
        service.runtime.engine,
        "generate",
        lambda request, trace: requests.append(request) or generate(request, trace),
    )
    return requests


@pytest.fixture
def chat(client):
    def ask(*messages, stream=False, **fields):
        return client.chat.completions.create(
            model="gpt-4o", messages=messages or [USER], stream=stream, extra_body={"max_tokens": 2, **fields}
        )

    return ask


def template_tokens(stock, messages, **variables):
    continued = messages[-1]["role"] == "assistant"
    return tuple(
        stock.apply_chat_template(
            messages, add_generation_prompt=not continued, continue_final_message=continued, **variables
        )["input_ids"]
    )


def test_a_value_that_asks_for_nothing_changes_nothing(chat, asked):
    idle = {
        **{"store": False, "metadata": {"run": "7"}, "tools": [], "tool_choice": "none", "functions": []},
        **{"parallel_tool_calls": True, "logit_bias": {}, "service_tier": "auto", "prompt_cache_key": "k"},
        **{"top_k": -1, "min_p": 0, "n": 1, "stop": [""], "user": {"id": 1}, "modalities": ["text"]},
        **{"response_format": {"type": "text"}, "stream_options": {"include_obfuscation": False}},
        **{"max_tokens": 2.0, "files": [], "audio": None, "add_generation_prompt": True},
    }
    chat()
    chat({**USER, "annotations": [], "tool_calls": [], "refusal": None, "id": "m1"}, **idle)
    chat(tool_choice="auto")
    chat(tools=TOOLS, tool_choice="none")
    assert asked[1:] == asked[:1] * 3


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ([said("system", QUESTION)], None),
        ([said("system", QUESTION), said("user", "")], None),
        ([said("user", QUESTION, name="clerk")], None),
        ([USER, said("assistant", "The captain is")], None),
        ([USER, said("assistant", "<think>Hm.</think>\n\nYsolde."), USER], None),
        ([USER, said("assistant", None), USER], [USER, said("assistant", ""), USER]),
        ([said("developer", [{"type": "text", "text": "Hi"}] * 2), USER], [said("system", "Hi\nHi"), USER]),
        ([USER, calling('{"q":"é"}') | {"content": None}, RESULT], [USER, calling({"q": "é"}), RESULT]),
        ([USER, calling('{"q": '), RESULT, said("assistant", "Ysolde."), USER], None),
        (
            [USER, {"role": "assistant", "function_call": {"name": "search"}}, said("function", A, name="f")],
            [USER, calling({}), said("tool", A, name="f")],
        ),
    ],
)
def test_the_prompt_is_the_chat_templates_own(chat, asked, stock, sent, meant):
    for context in (None, "find", "none"):
        chat(*sent, context=context)
        assert asked[-1].prompt.tokens == template_tokens(stock, meant or sent)


def test_python_takes_the_same_messages(open_rag, folder, stock, chat):
    rag, reply = open_rag(folder), chat().choices[0].message
    answer = rag.ask([USER, reply, USER, calling("{}"), RESULT], context="none", max_tokens=1)
    meant = [USER, said("assistant", reply.content), USER, calling({}), RESULT]
    assert tuple(answer.prompt_token_ids) == template_tokens(stock, meant)
    with pytest.raises(RequestError, match="Leave out the context"):
        rag.ask(QUESTION, context="find", passages=[A])


@pytest.mark.parametrize(
    "messages",
    [[said("system", QUESTION)], [USER, said("assistant", "It is")], [USER, calling("{}"), RESULT]],
)
def test_passages_go_before_the_question_whatever_follows_it(chat, asked, stock, messages):
    assert chat(*messages, documents=[C], on_miss="inline").qcfuse["stats"]["method_used"] == "qcfuse"
    text = stock.decode(asked[0].prompt.tokens)
    assert f"{C}\n\nQuestion: {QUESTION}" in text
    assert messages[-1]["content"] in stock.decode(asked[0].prompt.question)


def test_a_field_that_we_do_not_know_is_taken_for_a_label_and_named_in_the_reply(chat, asked):
    assert chat(prompt_cache_options={"ttl": "30m"}, store=True).qcfuse["ignored"] == []
    reply = chat(billing_hint={"team": 7}, stream_options={"heartbeat": True})
    assert reply.qcfuse["ignored"] == ["billing_hint", "stream_options.heartbeat"]
    assert asked[0] == asked[1]


@pytest.mark.parametrize(
    "fields", [{"enable_thinking": False}, {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}]
)
def test_thinking_can_be_turned_off_in_each_clients_way(chat, asked, stock, fields):
    chat(**fields)
    assert asked[0].prompt.tokens == template_tokens(stock, [USER], enable_thinking=False)


@pytest.mark.parametrize("markup", ["<|im_start|>", "<think>", "<tool_call>"])
def test_special_tokens_stay_text_wherever_a_caller_can_write(chat, asked, stock, markup):
    for text in ("plain", markup):
        messages = [
            said("system", text),
            said("user", text, name=text),
            calling(json.dumps({text: text}), text),
        ]
        tools = [{"type": "function", "function": {"name": text}}]
        chat(
            *messages, said("tool", text, tool_call_id=text), tools=tools, chat_template_kwargs={"mood": text}
        )
    plain, marked = (request.prompt.tokens for request in asked)
    special = stock.added_tokens_decoder
    assert [token for token in marked if token in special] == [token for token in plain if token in special]
    assert stock.decode(marked) == stock.decode(plain).replace("plain", markup)


def test_with_a_large_max_tokens_or_none_an_answer_may_fill_the_window(chat, asked):
    stop = chat().choices[0].message.content
    for longest in (65535, -1, None):
        assert chat(max_tokens=longest, stop=stop).choices[0].finish_reason == "stop"
        assert asked[-1].sampling.max_tokens == 4096 - len(asked[-1].prompt.tokens)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"functions": [{"name": "search"}]}, "`functions` is not supported. Send `tools`"),
        ({"documnets": [A]}, "`documnets` is not supported. Check its spelling"),
        ({"web_search_options": {}}, "`web_search_options` is not supported"),
        ({"guided_json": {"type": "object"}}, "Send `response_format`"),
        ({"logit_bias": {"7": 1}}, "logit_bias.*SGLang"),
        ({"min_p": 0.1}, "min_p.*SGLang"),
        ({"verbosity": "low"}, "`verbosity` is not supported with this value"),
        ({"max_tokens": 0}, "at least 1"),
        ({"context": "guess"}, "context"),
        ({"context": "none", "documents": [A]}, "Leave out the context"),
        ({"continue_final_message": True}, "always continued"),
        ({"messages": [USER, calling("{}")]}, "tool's result"),
        ({"messages": [USER, said("assistant", "", tool_calls=[{}]), RESULT]}, "needs a `function`"),
        ({"messages": [USER, calling("[" * 99 + "]" * 99), RESULT]}, "nested over 64"),
        ({"messages": [USER, calling("x" * 300_000), RESULT]}, "characters, far more"),
        ({"messages": [USER, calling('"\\ud800"'), RESULT]}, "not valid Unicode"),
    ],
)
def test_what_we_lack_is_refused_with_its_cause(chat, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(**fields)


def test_a_passage_that_was_just_encoded_was_not_cached_and_sources_can_be_sent_back(chat, http):
    fields = {"on_miss": "inline", "cache_salt": uuid.uuid4().hex, "template": "numbered"}
    one, two = A[::-1], B[::-1]  # Forgetting A or B would also remove what other tests taught of them.
    cold = chat(documents=[one, {"text": two, "id": 7}], **fields)
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert [(source["number"], source["text"]) for source in cold.qcfuse["sources"]] == [(1, one), (2, two)]
    warm = chat(documents=cold.qcfuse["sources"], **fields)
    stats = warm.qcfuse["stats"]
    cached = stats["reused_tokens"] + stats["cached_prefix_tokens"]
    assert warm.usage.prompt_tokens_details.cached_tokens == cached > stats["cached_prefix_tokens"]
    assert http.post("/v1/forget", json={"documents": cold.qcfuse["sources"]}).json()["removed"] == 2


def test_a_request_overrides_the_services_defaults(chat, service, asked, stock, http, monkeypatch):
    template = "{{ question }} Aus: {{ passages | join(' ') }}"
    monkeypatch.setattr(service, "defaults", Defaults("none", "cacheblend", 0.5, template))
    salt = {"cache_salt": uuid.uuid4().hex}
    http.post("/v1/precompute", json={"documents": [A], **salt})
    assert chat(documents=[A], **salt).qcfuse["stats"]["chunk_hits"] == 1
    chat(documents=[A], method="epic", ratio=0, template="numbered")
    chat()
    assert [(request.selector.name, request.ratio.share) for request in asked[:2]] == [
        ("cacheblend", 0.5),
        ("epic", 0),
    ]
    texts = [stock.decode(request.prompt.tokens) for request in asked]
    assert [("Aus:" in text, "[1]" in text) for text in texts] == [
        (True, False),
        (False, True),
        (False, False),
    ]


def test_a_completion_goes_on_from_the_prompt_as_it_is(client, asked, stock):
    prompt = f"<|im_start|>user\n{A}"
    tokens = stock(prompt)["input_ids"]

    def complete(given, **fields):
        return client.completions.create(model="gpt-4o", prompt=given, max_tokens=8, **fields)

    whole = complete(prompt, logprobs=2, best_of=1, echo=False, n=1, logit_bias={}, top_p=1)
    (choice,) = whole.choices
    assert (whole.object, whole.usage.prompt_tokens) == ("text_completion", len(tokens))
    assert {complete(form).choices[0].text for form in ([prompt], tokens, [tokens])} == {choice.text}
    streamed = complete(prompt, stream=True, extra_body={"context": "find"})
    assert "".join(chunk.choices[0].text for chunk in streamed) == choice.text
    assert {request.prompt.tokens for request in asked} == {tuple(tokens)}
    assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) == 8
    assert choice.logprobs.token_logprobs == [max(top.values()) for top in choice.logprobs.top_logprobs]
    for given, message in [
        ([A, B], "one prompt.*SGLang"),
        ("", "empty"),
        ([10**6], "vocabulary"),
        (7, "string"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            complete(given)


def test_models_go_by_their_served_names_and_other_routes_say_what_to_use(client, http, chat):
    assert [model.id for model in client.models.list()] == ["gpt-4o", "acme/chat"]
    assert client.models.retrieve("acme/chat").id == chat(model="acme/chat").model == "acme/chat"
    assert chat(model="default").model == "gpt-4o"
    with pytest.raises(openai.NotFoundError, match="--served-name"):
        client.models.retrieve("another")
    for path, remedy in {
        "/v1/responses/resp_1/cancel": "No response is stored",
        "/v1/embeddings": "/v1/documents",
        "/chat/completions": "/v1",
    }.items():
        reply = http.post(path, json={})
        assert (reply.status_code, remedy in reply.json()["error"]["message"]) == (404, True)


def test_serve_checks_its_defaults_before_it_loads_a_model(cli, tmp_path):
    for option, value in {
        "--context": "guess",
        "--ratio": 2,
        "--method": "magic",
        "--template": "absent",
    }.items():
        status, _, errors = cli("serve", "--port", 0, "--store", tmp_path, option, value)
        assert (status, str(value) in errors) == (2, True)


@pytest.fixture(params=["byte level", "byte fallback"])
def tokenizer(request, stock):
    if request.param == "byte level":
        return stock.backend_tokenizer
    pieces = ["▁", "▁a", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    made.add_tokens(["<think>", "</think>"])
    return made


@pytest.mark.parametrize(
    ("written", "stop", "text"),
    [
        ("a 🍎🍎 pear", [], "a 🍎🍎 pear"),
        ("a 🍎 harbour office", ["bour o"], "a 🍎 har"),
        ("a harbour", ["bour o"], "a harbour"),
        ("<think>Hm, é.</think>\n\n a é", [], "a é"),
        ("<think>Hm", [], ""),
    ],
)
def test_the_bytes_of_the_listed_tokens_join_to_the_text(tokenizer, written, stop, text):
    detokenizer, events = Detokenizer(tokenizer, [], stop), []
    for token in tokenizer.encode(written).ids:
        if not detokenizer.stopped:
            events.append((detokenizer.push(token), TokenOutput(token, False, -1.0)))
    events.append((detokenizer.flush(), None))
    listed = Logprobs(tokenizer, 0).for_chat(events)["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in listed).decode() == detokenizer.text == text


def test_a_continued_text_keeps_its_first_space(tokenizer):
    (token,) = tokenizer.encode(" a").ids
    detokenizer = Detokenizer(tokenizer, [], continues=True)
    assert (detokenizer.push(token).text, detokenizer.flush().text) == (" a", "")
    assert token_bytes(tokenizer, token) == b" a"


def test_a_reply_lists_the_bytes_of_its_text_and_no_end_token(chat, service, monkeypatch):
    (choice,) = chat(logprobs=True, max_tokens=20).choices
    joined = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert joined.decode(errors="replace") == choice.message.content
    monkeypatch.setattr(service.runtime.prompts, "end_tokens", frozenset(range(1024)))
    (choice,) = chat(logprobs=True).choices
    assert (choice.finish_reason, choice.logprobs.content) == ("stop", [])
