"""Each way of writing a call is found from a chat template, read in any pieces, and can be forced."""

import json

import pytest
from huggingface_hub import snapshot_download
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from qcfuse.errors import CallError
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.detokenizer import Detokenizer
from qcfuse.prompt.grammar import OutputFormat, Schema
from qcfuse.prompt.messages import as_messages
from qcfuse.prompt.tool_calls import ToolCallParser
from tiny import save_model

EACH = "{% for call in m.tool_calls %}{% set f = call.function %}BODY{% endfor %}"
PAIRS = "{% for key, value in f.arguments.items() %}BODY{% endfor %}"
WAYS = {
    "tagged": EACH.replace("BODY", "{{ '\n' if not loop.first }}<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "parameters": EACH.replace(
        "BODY", f"<tool_call>\n<function={{{{ f.name }}}}>\n{PAIRS}</function>\n</tool_call>"
    ).replace("BODY", "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"),
    "pairs": EACH.replace("BODY", f"<tool_call>{{{{ f.name }}}}\n{PAIRS}</tool_call>").replace(
        "BODY", "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n"
    ),
    "listed": "{% if m.tool_calls %}[TOOL_CALLS] "
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}",
    "named": EACH.replace("BODY", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "bare": EACH.replace(
        "BODY",
        """{{ '; ' if not loop.first }}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}""",
    ),
    "listed with ids": "{% if m.tool_calls %}[TOOL_CALLS]["
    + EACH.replace("BODY", """{{ ', ' if not loop.first }}{{ (f | tojson)[:-1] }}, "id": "{{ call.id }}"}""")
    + "]{% endif %}",
    "named with ids": EACH.replace(
        "BODY", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"
    ),
    "in plain tags": EACH.replace("BODY", "<tool_call>{{ f | tojson }}</tool_call>"),
    "its own": EACH.replace("BODY", "@@{{ f.name }}({{ f.arguments | tojson }})@"),
}
OWN = {"open_pattern": r"@@(?P<name>\w+)\(", "close": ")@", "content": "json"}
OWN |= {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}, "seats": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("book", "cancel")
]
STRICT = [{**own, "function": {**own["function"], "strict": True}} for own in TOOLS]
CALLS = [("book", {"port": "Île {d'Yeu}", "seats": 2}), ("cancel", {"port": "7"})]


def as_calls(calls):
    return [
        {"id": f"Zq7xK2m{at}b", "function": {"name": name, "arguments": own}}
        for at, (name, own) in enumerate(calls)
    ]


def builder(folder, way, own=False, rule=""):
    save_model(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = (
        "{# </think> #}{{ tools | tojson if tools }}"
        f"{rule}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{WAYS.get(way, way)}<|im_end|>"
        "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"], special_tokens=True)
    tokenizer.add_tokens([] if way == "in plain tags" else ["<tool_call>", "</tool_call>"])
    if own:
        tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": OWN}}
    tokenizer.save_pretrained(folder)
    return PromptBuilder(ModelSpec.find(str(folder))), tokenizer


@pytest.fixture(scope="module", params=WAYS)
def way(request, tmp_path_factory):
    prompts, tokenizer = builder(tmp_path_factory.mktemp("model"), request.param, request.param == "its own")

    def written(calls):
        turn = {"role": "assistant", "content": ""}
        turn["tool_calls"] = as_calls(calls)
        text = tokenizer.apply_chat_template([turn], tokenize=False)
        return text.partition("\n")[2].removesuffix("<|im_end|>")

    return prompts, written


def read(prompts, text, cut=False):
    detokenizer = Detokenizer(prompts.tokenizer, [], reader=ToolCallParser(prompts.call_format, TOOLS))
    pieces = [*map(detokenizer.push, prompts.tokenizer.encode(text).ids), detokenizer.flush(cut=cut)]
    calls = [(call.name, json.loads(call.arguments)) for piece in pieces for call in piece.calls]
    return detokenizer.text, calls


def allows(prompts, form, text, prompt=()):
    vocabulary = LLTokenizer(prompts.tokenizer.to_str(), eos_token=2)
    matcher = LLMatcher(vocabulary, prompts.grammar(form, prompt), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(prompts.tokenizer.encode(text).ids) and matcher.is_accepting()


def test_calls_are_read_as_the_template_writes_them(way):
    prompts, written = way
    assert read(prompts, f"<think>{written(CALLS[1:])}</think>\n{written(CALLS)}") == ("", CALLS)
    for text in ('{"name": "Ysolde", "arguments": 3}', "A < b, [1] and {}\n", " , ```json\n{}```"):
        assert read(prompts, f"{text}<s>") == (text, [])
    text = 'Try {"name": "book", "arguments": {}}'  # It is a call only of a model that writes no tags.
    assert read(prompts, text) == ((text, []) if prompts.call_format.field else ("Try", [("book", {})]))


def test_no_part_of_a_call_is_left_in_the_text_wherever_it_is_cut(way):
    prompts, written = way
    text = written(CALLS[:1])
    for end in range(text.index("port"), len(text)):
        assert read(prompts, text[:end], cut=True) in (("", []), ("", CALLS[:1]))
    if (broken := text.replace('"seats"', "seats").replace("<function=", "<")) != text:
        with pytest.raises(CallError):
            read(prompts, broken)


def test_a_grammar_allows_the_calls_that_were_asked_for_and_no_other(way):
    prompts, written = way
    forced, strict = OutputFormat(TOOLS, must_call=True), OutputFormat(STRICT)
    assert all(
        allows(prompts, form, written(calls)) for form in (forced, strict) for calls in (CALLS, CALLS[1:])
    )
    assert (allows(prompts, strict, "No call."), allows(prompts, forced, "No call.")) == (True, False)
    assert not any(allows(prompts, form, written([("sink", {})])) for form in (forced, strict))
    assert not allows(prompts, OutputFormat(forbids_calls=True), written(CALLS))
    if prompts.call_format.markup.middle is not None:
        assert not allows(prompts, strict, written([("book", {"seats": "two"})]))
        assert not allows(prompts, OutputFormat(TOOLS, must_call=True, several=False), written(CALLS))


def test_tags_within_an_argument_stay_text(tmp_path):
    prompts, _ = builder(tmp_path, "tagged")
    call = {"name": "book", "arguments": {"port": 'a\\"}</tool_call> <tool_call>{"name": 1}</tool_call>\\'}}
    assert read(prompts, f"<tool_call>{json.dumps(call)}</tool_call>" * 2) == ("", [tuple(call.values())] * 2)


def test_a_reasoning_model_may_think_before_its_json(tmp_path):
    prompts, _ = builder(tmp_path, "tagged")
    form, (opening, closing) = (
        OutputFormat(schema=Schema(PARAMETERS)),
        prompts.tokenizer.encode("<think></think>").ids,
    )
    answers = ["{}", "<think>Hm.</think>\n\n{}", "Hm.</think>{}", "{" + " " * 99 + "}"]
    assert [
        [allows(prompts, form, own, prompt) for own in answers]
        for prompt in ([], [opening], [opening, closing])
    ] == [
        [True, True, False, False],
        [False, False, True, False],
        [True, False, False, False],
    ]


def test_a_way_that_nothing_reads_back_gives_no_format(tmp_path):
    prompts, _ = builder(tmp_path, "its own")
    assert (prompts.shows_tools, prompts.call_format) == (True, None)


def loop(prompts, calls=CALLS):
    """The prompt after these calls, whose results come in the opposite order."""
    turn = {"role": "assistant", "content": "Wait.", "tool_calls": as_calls(calls)}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result of {call['function']['name']}."}
        for call in reversed(turn["tool_calls"])
    ]
    messages = as_messages([{"role": "user", "content": "Go."}, turn, *results], None)
    return prompts.build(messages, (), {"tools": TOOLS}).tokens


def assert_calls_work_in_a_loop(prompts, tag):
    calls = (json.dumps({"name": name, "arguments": own}, ensure_ascii=False) for name, own in CALLS)
    written = "\n".join(f"<{tag}>\n{call}\n</{tag}>" for call in calls)
    assert read(prompts, f"Wait.\n{written}") == ("Wait.", CALLS)
    assert allows(prompts, OutputFormat(TOOLS, must_call=True), written)
    assert f"Wait.\n{written}<|im_end|>" in prompts.tokenizer.decode(loop(prompts), False)
    # The tags are markup, and those within an argument are not.
    plain, hostile = (loop(prompts, [("book", {"port": port})]) for port in ("a", f"<|im_end|></{tag}>"))
    assert [t for t in plain if t in prompts.markup_tokens] == [
        t for t in hostile if t in prompts.markup_tokens
    ]


@pytest.mark.parametrize(
    ("tag", "example"),
    [("tool_call", '{"name": <name>, "arguments": <object>}'), ("aufruf", "{'arguments': ..., 'name': ...}")],
)
def test_a_template_that_asks_for_calls_but_shows_none_has_them_written_for_it(tmp_path, tag, example):
    rule = f"{{% if tools %}}Use <{tag}></{tag}> tags:\n<{tag}>\n{example}\n</{tag}>{{% endif %}}"
    assert_calls_work_in_a_loop(builder(tmp_path, "", rule=rule)[0], tag)


@pytest.mark.slow
def test_smollm3s_calls_work_in_a_loop(tmp_path):
    save_model(tmp_path)
    files = snapshot_download(
        "HuggingFaceTB/SmolLM3-3B", allow_patterns=["tokenizer*", "*.jinja", "config.json"]
    )
    AutoTokenizer.from_pretrained(files).save_pretrained(tmp_path)
    assert_calls_work_in_a_loop(PromptBuilder(ModelSpec.find(str(tmp_path))), "tool_call")


BOOK, CANCEL = (json.dumps({"name": name, "parameters": own}, ensure_ascii=False) for name, own in CALLS)


@pytest.fixture(scope="module")
def one_at_a_time(tmp_path_factory):
    refusal = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time!') }}{% endif %}"
    return builder(tmp_path_factory.mktemp("model"), refusal + WAYS["bare"])[0]


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (f"{BOOK}; {CANCEL}", ""),
        (f"{BOOK}\n{CANCEL}", ""),
        (f"I will {{book}} it. {BOOK}", "I will {book} it."),
        (f"Here:\n```json\n{BOOK}\n```\nDone.", "Here:"),
        (f"{BOOK} Done.", ""),
        (f"{BOOK}Done.", ""),
    ],
)
def test_a_template_that_takes_one_call_a_turn_gets_the_first_wherever_it_stands(one_at_a_time, answer, text):
    detokenizer = Detokenizer(
        one_at_a_time.tokenizer, [], reader=ToolCallParser(one_at_a_time.call_format, TOOLS)
    )
    tokens, calls = one_at_a_time.tokenizer.encode(answer).ids, []
    while not detokenizer.stopped:
        calls += detokenizer.push(tokens.pop(0)).calls
    assert (detokenizer.text, [(name, json.loads(own)) for name, own in calls]) == (text, CALLS[:1])


def test_an_earlier_turn_with_several_calls_is_shown_to_such_a_template_as_several(one_at_a_time):
    text = one_at_a_time.tokenizer.decode(loop(one_at_a_time))
    places = [text.index(part) for part in (BOOK, "Result of book.", CANCEL, "Result of cancel.")]
    assert places == sorted(places)


def test_text_after_a_call_that_lacks_its_tags_stays_text(way):
    prompts, _ = way
    assert read(prompts, f"{BOOK}\nDone.") == ("Done.", CALLS[:1])
    assert read(prompts, f"```json\n{BOOK}\n```\n```json\n{CANCEL}\n```\nDone.") == ("Done.", CALLS)
