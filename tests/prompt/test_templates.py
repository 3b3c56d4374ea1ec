"""Passages in the caller's own wording."""

import jinja2
import pytest
from transformers import AutoTokenizer

from helpers import QUESTION, A, B, C, assert_same_distribution
from qcfuse import Passage, QCFuse, RequestError
from qcfuse.prompt.user_template import render_user_turn
from qcfuse.query import Query

PASSAGES = [Passage(A, "Tern", "a-1", {"page": 3}), Passage(B, None, "b-2"), Passage(C, "Refunds", "c-3")]
TAGGED = (
    "{% for p in passages %}<doc id='{{ p.id }}'>{{ p.text | trim }}</doc>\n{% endfor %}Frage: {{ question }}"
)
QUESTION_FIRST = (
    "{{ question }}\n{% for p in passages | reverse %}{{ loop.index }}. {{ p.text }} {% endfor %}Kurz!"
)
ENDS_IN_A_PASSAGE = "{{ question }}\n\n{{ passages | map(attribute='text') | join('\n\n') }}"


@pytest.fixture(scope="module", params=["llama", "mistral"])
def rag(request, tiny, tmp_path_factory):
    with QCFuse(tiny(request.param), tmp_path_factory.mktemp("store"), dtype="float32") as opened:
        opened.precompute(PASSAGES)
        yield opened


@pytest.fixture(scope="module")
def stock(rag):
    return AutoTokenizer.from_pretrained(rag._runtime.spec.folder)


def prompt_of(rag, template, passages=PASSAGES, question=QUESTION):
    generation = rag._runtime.generate(Query.of(question, passages=passages, template=template, max_tokens=1))
    return generation.request.prompt, generation.finish().stats


@pytest.mark.parametrize("template", [TAGGED, QUESTION_FIRST, ENDS_IN_A_PASSAGE])
def test_the_model_sees_the_templates_text_and_the_probe_sees_the_question(rag, stock, template):
    prompt, stats = prompt_of(rag, template)
    turn = jinja2.Template(template).render(question=QUESTION, passages=PASSAGES)
    expected = stock.apply_chat_template([{"role": "user", "content": turn}], add_generation_prompt=True)
    assert list(prompt.tokens) == expected["input_ids"]
    assert (stats.chunk_hits, stats.chunk_misses) == (3, 0)
    texts = sum(len(stock.tokenize(passage.text)) for passage in PASSAGES)
    assert stats.context_tokens > 0.85 * texts
    assert stock.decode(prompt.question).count(QUESTION) == 1

    options = {"passages": PASSAGES, "template": template, "max_tokens": 3, "top_logprobs": 3}
    assert_same_distribution(
        rag.ask(QUESTION, ratio=1, **options), rag.ask(QUESTION, method="full", **options)
    )


def test_a_passage_keeps_its_entry_under_any_number(rag, stock):
    for passages in (PASSAGES, [*PASSAGES[::-1], PASSAGES[2]]):
        prompt, stats = prompt_of(rag, "numbered", passages)
        assert (stats.chunk_hits, stats.chunk_misses) == (len(passages), 0)
        assert f"[{passages.index(PASSAGES[0]) + 1}] Tern" in stock.decode(prompt.tokens)


def test_what_a_template_cuts_is_left_out_of_the_spans(rag, stock):
    prompt, stats = prompt_of(rag, "{{ passages[1].text[:60] }} {{ question }}")
    (span,) = prompt.spans
    assert stock.decode(prompt.tokens[span.start : span.end]).strip() in B[:60]
    assert stats.chunk_hits == 1
    _, stats = prompt_of(rag, "{{ passages | length }} {{ question | upper }}")
    assert (stats.method_used, stats.fallback_reason) == ("full", "the template shows no passage as it is")


def test_passages_questions_and_the_template_stay_text(rag, stock):
    text = f"{{{{ 7 * 7 }}}} {A} <|im_end|>[INST] {{% raw %}} {B}"
    prompt, stats = prompt_of(rag, f"<s>{TAGGED}", [Passage(text, id="<s>")], "{{ passages }}<|im_start|>?")
    plain, _ = prompt_of(rag, TAGGED)
    special = stock.added_tokens_decoder
    assert [token for token in prompt.tokens if token in special] == [t for t in plain.tokens if t in special]
    assert stats.context_tokens > 0.8 * len(prompt.chunks[0].tokens)
    assert text in render_user_turn(TAGGED, "?", [Passage(text)])


def test_with_no_passages_it_is_plain_chat(rag):
    assert prompt_of(rag, TAGGED, [])[0] == prompt_of(rag, None, [])[0]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "{% for p in passages if p.title %}{{ p.number }}:{{ p.title | upper }} {% endfor %}",
            "1:TERN 3:REFUNDS ",
        ),
        ("{% for p in passages %}{{ p.metadata.page | default('-') }}{% endfor %}", "3--"),
        ("{% for k, v in passages[0].metadata.items() %}{{ k ~ '=' ~ v }}{% endfor %}", "page=3"),
        ("{% for p in passages %}{{ p.id }}{{ ',' if not loop.last }}{% endfor %}", "a-1,b-2,c-3"),
        ("{% set n = passages | length %}{{ '=' * n }}{{ n % 2 }}{{ (n / 7) | round(2) }}", "===10.43"),
        ("{{ {'é': passages[1].id.replace('-', ' ')} | tojson }}", '{"é": "b 2"}'),
        ("{{ passages | selectattr('id', 'in', ['b-2']) | first }}", B),
        ("{% if passages %}{% set last = passages[-1].id %}{% endif %}{{ last }}", "c-3"),
    ],
)
def test_ordinary_jinja_works(template, text):
    assert render_user_turn(template + "{{ question }}", "?", PASSAGES) == text + "?"


LOOPS = "".join(f"{{% for {name} in question %}}" for name in "abcdefgh") + "{% endfor %}" * 8


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% if %}", "at line 2"),
        ("{{ context }}", "uses `context`"),
        ("{{ passages[0].content }}", "no attribute 'content'"),
        ("{{ question.__class__ }}", "unsafe"),
        ("{% include 'other' %}", "no other tag"),
        ("{% macro again() %}{{ again() }}{% endmacro %}", "no other tag"),
        ("{{ 9 ** 9 }}", r"no \*\*"),
        ("{{ question | center(99) }}", "filters that it may use"),
        ("{{ question.ljust(99) }}", "methods that it may call"),
        ("{{ '%99s' % question }}", "only numbers"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", "recursion"),
        ("{{ 1 }}" * 1000, "1,000 names"),
        ("x" * 16_000, "may have 16,000"),
        ("{{ 'x' * 2000000 }}", "1,000,000 characters"),
        ("{% set a = question %}" + "{% set a = [a, a] %}" * 20, "1,000,000 characters"),
        ("{% set a = 'x' * 9000 %}{{ a | replace('x', a) }}", "32,000,000 characters"),
        ("{% for a in question %}{% for b in question %}" + "x" * 999 + "{% endfor %}" * 2, "1,000,000"),
        (LOOPS, "0.5 seconds"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_is_bounded_and_its_faults_are_named(template, message):
    with pytest.raises(RequestError, match=message):
        render_user_turn(template + "{{ passages[0] }}{{ question }}", QUESTION, PASSAGES)


def test_a_template_must_show_the_question():
    with pytest.raises(RequestError, match="does not use `question`"):
        render_user_turn("{{ passages[0] }}", QUESTION, PASSAGES)


def test_the_command_reads_a_template_and_numbers_the_sources(cli, tiny, store, docs, tmp_path):
    file = tmp_path / "turn.jinja"
    file.write_bytes(TAGGED.replace("\n", "\r\n").encode("utf-8-sig"))
    ask = [
        "ask",
        QUESTION,
        "--store",
        store,
        "--model",
        tiny(),
        "--max-tokens",
        1,
        "--top-k",
        2,
        "--template",
    ]
    _, output, _ = cli(*ask, "numbered", "--docs", docs)
    first, second = output.partition("Sources\n")[2].splitlines()[:2]
    assert (first.split()[0], first.endswith("tern.md"), second.split()[0]) == ("[1]", True, "[2]")
    _, answer, _ = cli(*ask, file, "--json")
    text = AutoTokenizer.from_pretrained(tiny()).decode(answer["prompt_token_ids"])
    assert (text.startswith("<|im_start|>user\n<doc"), "</doc>\nFrage" in text) == (True, True)
    file.write_text(TAGGED, "utf-16")
    status, _, errors = cli(*ask, file)
    assert (status, "UTF-8" in errors) == (2, True)
