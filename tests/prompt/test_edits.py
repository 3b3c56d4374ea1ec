"""KV is reused only for text that is really the same."""

import html
import json
import random
import textwrap
from functools import partial

import pytest

from helpers import QUESTION, A, B, C
from qcfuse import QCFuse
from qcfuse.query import Query
from qcfuse_eval.data.generated import edits

HEAD = "Staff who travel for the cooperative must book their rooms through the office."
FACT = "The hotel limit is 150 dollars a night, and breakfast is not included."
TAIL = 'Receipts must reach the "finance & pay" desk within ten days of the journey, or nothing is repaid.'
RULE = f"{HEAD} {FACT} {TAIL}"
FIND = {"context": "find", "max_tokens": 1, "ratio": 0}


@pytest.fixture(scope="module")
def knowing(tiny, tmp_path_factory):
    with QCFuse(
        tiny(), tmp_path_factory.mktemp("edits"), device="cpu", dtype="float32", prefix_budget=0
    ) as rag:
        yield rag


def reused(rag, question, **options):
    """The text whose KV came from the store."""
    generation = rag._runtime.generate(Query.of(question, **FIND | options))
    generation.finish()
    prompt = generation.request.prompt
    return rag._runtime.prompts.tokenizer.decode([prompt.tokens[at] for at in prompt.context])


def reused_of(rag, known, shown):
    rag.precompute([known], tenant=(tenant := f"{known}{shown}"))
    return reused(rag, f"Read this.\n\n{shown}\n\n{QUESTION}", tenant=tenant)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("150", number) for number in ("50", "1050", "1500", "450", "15", "150.5", "-150", "1 50")),
        ("is not included", "is included"),
        ("The hotel", "The old hotel"),
        (FACT, "There is no limit at all."),
        (f"{FACT} ", ""),
        ("night,", "night?"),
    ],
)
def test_nothing_that_touches_or_follows_a_change_is_reused(knowing, old, new):
    text = reused_of(knowing, RULE, RULE.replace(old, new))
    assert HEAD in text
    assert RULE[: RULE.index(old) + (len(old) if old[0].isalpha() else 0)].strip().startswith(text.strip())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("150 dollars is the limit.", "50 dollars is the limit."),
        ("50 dollars is the limit.", "150 dollars is the limit."),
        ("Limit: 150\n", "Limit: 450\n"),
        ("Alice: ", "Robert: "),
        ("Flour store\n", "Timber store\n"),
        ("The manager is Alice. ", "The manager is Robert. "),
        ("Alice, who runs the office, says so. ", "Robert, who runs the office, says so. "),
        ("张三是经理。", "李四是经理。"),
        ("Alice runs the office. ", "Since May, nobody has been in charge. "),
        ("The deposit is 150. ", "Nothing is due before the year 2031. "),
    ],
)
def test_a_change_in_the_first_words_is_not_taken_for_a_trim(knowing, old, new):
    assert reused_of(knowing, f"{old}{RULE}", f"{new}{RULE}") == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("The deposit is 150 dollars.\n", "Nobody pays anything before the year 2031!\n"),
        ("Approved by the board\n", "This was withdrawn in May.\n"),
        ("The deposit is 150 dollars.\n\n", "Withdrawn (see below)\n\n"),
        ("The deposit is 150 dollars.\n", "Since May, none of this holds:\n"),
        ("The deposit is 150 dollars.\n", 'The board said "never".\n'),
        ("The deposit is 150 dollars.\n", "Nothing is due [2]\n"),
        ("Alice runs the office. ", "Nobody is in charge.\n"),
        ("押金是一百五十元。\n", "本规定已经作废\n"),
        ("[Draft]\n", "[Final]\n"),
        ("6' rooms only. ", '6" rooms only. '),
        ("-5 degrees is the limit. ", "5 degrees is the limit. "),
        ("$150 is the limit. ", "€150 is the limit. "),
    ],
)
@pytest.mark.parametrize("wrap", [str, json.dumps, partial(textwrap.indent, prefix="> ")])
def test_a_first_line_that_was_replaced_is_not_taken_for_a_trim(knowing, old, new, wrap):
    assert reused_of(knowing, f"{old}{RULE}", wrap(f"{new}{RULE}")) == ""


CODE = """def settle(account, ledger, limit):
    for entry in ledger.entries_of(account, since=account.opened):
        account.balance = account.balance + entry.amount
        notify(account.owner, "Your balance has changed", urgent=False)
    return Receipt(account.number, account.balance, issued_by=ledger.clerk)"""


@pytest.mark.parametrize(
    ("known", "old", "new"),
    [
        (f"{HEAD} A bed must be 6' wide or more. {TAIL}", "6'", '6"'),
        (f"{HEAD} A bed must be 6' wide or more. {TAIL}", "6'", "6"),
        (f"{HEAD} Names must match a\\d+ to count. {TAIL}", "\\d", "d"),
        (f"{HEAD}\nOslo\t\t150\n{TAIL}", "\t\t150", "\t150\t"),
        (f"{HEAD}\n- hotels\n- trains, which are free\n{TAIL}", "- trains", "  - trains"),
        (CODE, "        notify", "    notify"),
        (CODE, "        notify", "notify"),
        (CODE, "    return", "        return"),
    ],
)
@pytest.mark.parametrize("wrap", [str, json.dumps, html.escape])
def test_a_changed_quote_backslash_tab_or_indentation_is_an_edit(knowing, known, old, new, wrap):
    assert known.split()[-1][-7:-2] in reused_of(knowing, known, wrap(known))
    text = reused_of(knowing, known, wrap(known.replace(old, new)))
    after = known[known.index(old) + len(old) :]
    assert known[10:25] in text
    assert not any(word in text for word in ("Receipt", "repaid", after[3:15]))


def test_code_that_is_indented_as_a_whole_is_reused_up_to_a_line_that_is_not(knowing):
    shown = textwrap.indent(CODE, "  ")
    assert "issued_by" in reused_of(knowing, CODE, shown)
    text = reused_of(knowing, CODE, shown.replace("        notify", "    notify"))
    assert ("entry.amount" in text, "urgent" in text) == (True, False)


def test_no_generated_edit_leaves_kv_from_after_the_change(knowing):
    for number in range(32):
        example = edits("tuning", number, random.Random(number))
        (shown,) = {p.text for p in example.passages} - {p.text for p in example.known}
        text, old = reused_of(knowing, example.known[0].text, shown).strip(), example.known[0].text
        assert (old.startswith(text), shown.startswith(text)) == (True, True)


@pytest.mark.parametrize(
    "shown",
    [
        f'<doc id="3">{RULE}</doc>',
        f"Document 2\n{RULE}",
        f"3. {FACT} {TAIL}",
        f"...{RULE[27:-20]}...",
        json.dumps({"text": RULE}),
        json.dumps(json.dumps(RULE)),
        html.escape(RULE),
        textwrap.fill(RULE, 90),
        textwrap.indent(textwrap.fill(RULE, 90), "> "),
    ],
)
@pytest.mark.parametrize("title", [None, "Travel"])
def test_a_passage_that_was_wrapped_numbered_trimmed_or_escaped_is_still_reused(knowing, shown, title):
    knowing.precompute([{"title": title, "text": RULE}], tenant=(tenant := f"{title}{shown}"))
    text = reused(knowing, f"{shown}\n\n{QUESTION}", tenant=tenant)
    assert ("150 dollars" in text, "within ten days" in text) == (True, True)


@pytest.mark.parametrize("first_known", ["precomputed", "learned"])
def test_a_version_that_recurs_gets_kv_of_its_own_and_the_old_one_keeps_its(rag, first_known):
    def send(rule, before, after):
        """The passages from which the rule's last words have their KV."""
        asked = f"[1]\n{before}\n\n[2]\n{rule}\n\n[3]\n{after}\n\n{QUESTION}"
        generation, decode = (
            rag._runtime.generate(Query.of(asked, **FIND)),
            rag._runtime.prompts.tokenizer.decode,
        )
        generation.finish()
        prompt = generation.request.prompt
        return [
            decode(s.chunk.tokens).strip()
            for s in prompt.spans
            if TAIL in decode(prompt.tokens[s.start : s.end])
        ]

    edited = RULE.replace("150", "450")
    if first_known == "precomputed":
        rag.precompute([RULE])
    else:
        send(RULE, A, B), send(RULE, C, A)
    assert RULE not in send(edited, B, C) + send(edited, A, B)
    assert (send(edited, C, B), send(RULE, B, A)) == ([edited], [RULE])


def test_a_template_that_changes_a_passage_gets_no_kv_from_after_the_change(rag):
    template = "{% for p in passages %}{{ p.text | replace('office', 'agency') }}\n{% endfor %}{{ question }}"
    text = reused(rag, QUESTION, context="retrieve", passages=[RULE], template=template)
    assert text and HEAD.startswith(text.strip())
