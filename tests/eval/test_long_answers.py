"""Chats, summaries and long answers in `qcfuse eval`, and `qcfuse explain`."""

import json
import shutil

import pytest

from helpers import QUESTION, A, B, C
from qcfuse import DocumentError, Passage
from qcfuse_eval.data.datasets import load_examples
from qcfuse_eval.quality.evaluate import with_neighbours
from qcfuse_eval.quality.scores import terms_lost
from tiny import CHATML

EARLIER = ({"role": "user", "content": "Tell me of the Tern."}, {"role": "assistant", "content": "A ferry."})
MESSAGES = [*EARLIER, {"role": "user", "content": QUESTION}]
GOLD = "Her captain is Ysolde Brackwater, who has sailed her for 12 years."
MTRAG = {
    "input": [
        {"speaker": own["role"].replace("assistant", "agent"), "text": own["content"]} for own in MESSAGES
    ],
    "contexts": [{"document_id": "1", "text": text} for text in (A, B, C)],
    "targets": [{"speaker": "agent", "text": GOLD}],
}


@pytest.fixture
def saved(tmp_path):
    def save(*records):
        (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        return path

    return save


@pytest.fixture
def evaluate(cli, tiny, tmp_path):
    def run(data, *options):
        common = ["--model", tiny(), "--dtype", "float32", "--max-tokens", 6, "--out", tmp_path / "out"]
        status, _, errors = cli("eval", data, *common, *options)
        assert status == 0, errors
        return [json.loads(line) for line in (tmp_path / "out" / "results.jsonl").read_text().splitlines()]

    return run


def test_a_chat_is_read_alike_in_each_layout(saved):
    plain = {"answer": GOLD, "passages": [A, B, C]}
    path = saved(
        plain | {"messages": MESSAGES}, plain | {"question": MESSAGES}, MTRAG, MTRAG | {"contexts": []}
    )
    found = [(e.history, e.question, e.answers, [p.text for p in e.passages]) for e in load_examples(path)]
    assert found == [(EARLIER, QUESTION, (GOLD,), [A, B, C])] * 3


@pytest.mark.parametrize(
    ("options", "refusal"),
    [(["--later-turns"], "follows an answer"), (["--min-context-tokens", 60], "the 60 tokens")],
)
def test_questions_are_filtered_before_they_are_counted(
    cli, evaluate, saved, tiny, tmp_path, options, refusal
):
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    first = {"messages": opening, "answer": GOLD, "passages": ["Ysolde."]}
    rows = evaluate(saved(first, MTRAG, first), "--methods", "epic", "--limit", 1, *options)
    assert [row["question"] for row in rows] == [QUESTION] * 2
    status, _, errors = cli("eval", saved(first), "--model", tiny(), "--out", tmp_path / "none", *options)
    assert (status, refusal in errors) == (2, True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": EARLIER, "passages": [A]}, "must end with a user's"),
        ({"messages": MESSAGES, "question": "Another?", "passages": [A]}, "is not the last of its"),
        (MTRAG | {"input": ["Hello"]}, "not in MTRAG's layout"),
        ({"meeting_transcripts": [{"speaker": "A"}]}, "not in QMSum's layout"),
    ],
)
def test_a_wrong_record_is_named(saved, record, message):
    with pytest.raises(DocumentError, match=message):
        load_examples(saved(record))


def test_a_meeting_gives_a_question_for_each_query_and_loses_no_turn(saved):
    turns = [{"speaker": f"Speaker {n}", "content": A * 3} for n in range(20)]
    queries = {f"{kind}_query_list": [{"query": kind, "answer": GOLD}] for kind in ("general", "specific")}
    first, second = load_examples(saved({"meeting_transcripts": turns, **queries}))
    assert ({first.question, second.question}, len(first.passages) > 1) == ({"general", "specific"}, True)
    assert "\n".join(p.text for p in first.passages) == "\n".join(f"Speaker {n}: {A * 3}" for n in range(20))


def test_longbenchs_summaries_get_a_question(saved):
    (example,) = load_examples(saved({"input": "", "context": A, "answers": [GOLD], "dataset": "gov_report"}))
    assert example.question == "Summarise the passages."


def test_names_and_numbers_that_only_full_prefill_gave_are_listed():
    full = "1. The ferry of Ysolde Brackwater takes 120 people.\n2. It left in May, and I saw it."
    assert terms_lost("Ysolde takes 1200 people in May.", full) == {
        "terms": 4,
        "terms_lost": ["120", "Brackwater"],
    }


def test_long_answers_have_kl_for_each_token_and_count_the_terms(evaluate, saved, tmp_path, rag):
    (_, free), (full, long) = (
        evaluate(saved(MTRAG), "--methods", "reuse", "--answers", own) for own in ("free", "long")
    )
    assert long["kl"] == pytest.approx(free["kl"] / len(rag._runtime.prompts.text_tokens(GOLD)))
    assert (full["terms_lost"], "Names and numbers lost" in (tmp_path / "out" / "report.md").read_text()) == (
        [],
        True,
    )
    assert b"/Type3" not in (tmp_path / "out" / "paper.pdf").read_bytes()


def test_with_a_temperature_every_method_has_the_same_seed(evaluate, data):
    greedy, *_ = evaluate(data, "--limit", 1, "--methods", "qcfuse@1")
    full, exact = evaluate(data, "--limit", 1, "--methods", "qcfuse@1", "--temperature", 2)
    assert exact["text"] == full["text"] != greedy["text"]


def test_think_reaches_the_chat_template(evaluate, cli, data, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(
        CHATML + "{% if not enable_thinking %}No thinking.{% endif %}"
    )
    plain, thinking = (
        evaluate(data, "--model", folder, "--limit", 1, "--methods", "epic", *own)
        for own in ([], ["--think"])
    )
    assert all(own["prompt_tokens"] < plain[0]["prompt_tokens"] for own in thinking)
    assert "no room to think" in cli("eval", data, "--think", "--answers", "short")[2]


def test_fusionrag_encodes_a_passage_behind_its_nearest_neighbours(evaluate, saved, rag, tmp_path):
    twin, prompts = A.replace(".", "!"), rag._runtime.prompts
    passages = [Passage(text) for text in (A, B, C, twin)]
    ours, nearest = (prompts.chunk(own, "").tokens for own in passages[::3])
    primer = with_neighbours(passages, prompts, tmp_path / "primers.json").primer_for(ours)
    assert tuple(primer[-len(nearest) :]) == nearest
    assert len(primer) == sum(len(prompts.chunk(own, "").tokens) for own in passages[1:])
    methods = "fusionrag@0.2,fusionrag-neighbours@0.2,fusionrag-neighbours@1"
    full, alone, behind, exact = evaluate(saved(MTRAG), "--methods", methods)
    assert (alone["kl"] != behind["kl"], exact["text"]) == (True, full["text"])
    assert exact["kl"] == pytest.approx(0, abs=1e-4)


def test_explain_shows_where_the_stored_answers_part(evaluate, cli, data, tmp_path):
    rows = evaluate(data, "--methods", "random@0.2,qcfuse@1")
    differs = next(row for row in rows if not row["same"])
    command = ["explain", tmp_path / "out", "--question", differs["number"]]
    found = cli(*command, "--json")[1]
    assert found["answers"]["method"] == differs["text"] != found["answers"]["full"]
    likeliest, suspects = found["parting"]["likeliest"], found["parting"]["suspects"]
    assert likeliest["full"][0] != likeliest["method"][0]
    assert [own["recomputed"] for own in suspects] == [
        own["position"] in differs["recomputed_positions"] for own in suspects
    ]
    assert (len(suspects), "They part at token" in cli(*command)[1]) == (10, True)
    assert "do not part" in cli(*command, "--method", "qcfuse")[1]
    assert "has no question 9" in cli("explain", tmp_path / "out", "--question", 9)[2]
    assert "has no finished run" in cli("explain", tmp_path, "--question", 1)[2]


def test_the_report_is_made_again_from_the_stored_answers(evaluate, cli, data, tmp_path):
    evaluate(data, "--methods", "epic")
    out = tmp_path / "out"
    made = {file: file.read_bytes() for file in map(out.joinpath, ("report.md", "summary.tex", "paper.png"))}
    for file in made:
        file.unlink()
    assert cli("report", out)[0] == 0
    assert made == {file: file.read_bytes() for file in made}
