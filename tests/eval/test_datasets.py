"""Data sets in each layout, generated tasks, and scores."""

import csv
import json
import math

import pytest
import torch

from qcfuse import DocumentError, Source
from qcfuse.example import Example
from qcfuse_eval.data import datasets, generated
from qcfuse_eval.data.datasets import TaskOptions, load_examples, load_task
from qcfuse_eval.quality import scores

QUESTION = "Who steers the Tern?"
TITLES, TEXTS = ["Tern", "Ysolde"], ["It is a ferry. It is yellow.", "She steers it."]
PASSAGES = [{"title": title, "text": text} for title, text in zip(TITLES, TEXTS, strict=True)]
SENTENCES = [["It is a ferry.", " It is yellow."], ["She steers it."]]
EXPECTED = Example(QUESTION, [Source(**passage) for passage in PASSAGES], ("Ysolde",))

LAYOUTS = {
    "official": {
        "question": QUESTION,
        "answer": "Ysolde",
        "context": list(zip(TITLES, SENTENCES, strict=True)),
    },
    "hub": {"question": QUESTION, "answer": "Ysolde", "context": {"title": TITLES, "sentences": SENTENCES}},
    "musique": {
        "question": QUESTION,
        "answer": "Ysolde",
        "answer_aliases": [],
        "paragraphs": [{"title": p["title"], "paragraph_text": p["text"]} for p in PASSAGES],
    },
    "longbench": {
        "input": QUESTION,
        "answers": ["Ysolde"],
        "context": "".join(f"Passage {n}:\n{p['title']}\n{p['text']}\n" for n, p in enumerate(PASSAGES, 1)),
    },
    "cacheblend": {"question": QUESTION, "answers": [["Ysolde"]], "ctxs": PASSAGES},
    "plain": {"question": QUESTION, "answers": "Ysolde", "passages": PASSAGES},
    "flashrag": {"question": QUESTION, "golden_answers": ["Ysolde"], "passages": PASSAGES},
}


def words(text):
    return len(text.split())


def write_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_example(tmp_path, layout):
    (tmp_path / "list.json").write_text(json.dumps([LAYOUTS[layout]]))
    lines = write_lines(tmp_path / "lines.jsonl", [LAYOUTS[layout]])
    assert load_examples(tmp_path / "list.json") == load_examples(lines) == [EXPECTED]


@pytest.mark.parametrize(
    "rows",
    [
        [["question", "answers", "passages"], [QUESTION, '["Ysolde", "Y"]', json.dumps(TEXTS)]],
        [["Question", "Answers", "Passages"], [QUESTION, repr(["Ysolde", "Y"]), "\n\n".join(TEXTS)]],
        [
            ["Our questions"],
            ["question", "answer 1", "answer 2", "passage_1", "passage_2", "passage_3"],
            [QUESTION, "Ysolde", "Y", *TEXTS, ""],
        ],
    ],
)
def test_a_table_as_people_save_it(tmp_path, rows):
    with (tmp_path / "data.CSV").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    assert load_examples(tmp_path / "data.CSV") == [
        Example(QUESTION, list(map(Source, TEXTS)), ("Ysolde", "Y"))
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": QUESTION, "passages": TEXTS}, "no 'answers'"),
        ({"answers": ["x"], "passages": TEXTS}, "no 'question'"),
        ({**LAYOUTS["plain"], "passages": []}, "no passages"),
        ({**LAYOUTS["plain"], "passages": [7]}, "Passage 1 has no text"),
        ({**LAYOUTS["plain"], "answers": [{}]}, "must be a string"),
        ("words", "not an object"),
    ],
)
def test_a_bad_record_is_named_by_file_and_number(tmp_path, record, cause):
    path = write_lines(tmp_path / "data.jsonl", [LAYOUTS["plain"], record])
    with pytest.raises(DocumentError, match=f"data.jsonl, line 2: .*{cause}"):
        load_examples(path, answered=True)


UNUSED_FIELDS = {
    "official": {"_id": "5a8", "type": "bridge", "supporting_facts": [["Tern", 0]], "evidences": [TITLES]},
    "hub": {"type": "bridge", "level": "hard", "supporting_facts": {"title": TITLES, "sent_id": [0, 0]}},
    "musique": {
        "id": "2hop__1_2",
        "answerable": True,
        "question_decomposition": [{"id": 1, "question": "What?", "answer": "Tern"}],
        "paragraphs": [
            {"idx": n, "is_supporting": not n, **p} for n, p in enumerate(LAYOUTS["musique"]["paragraphs"])
        ],
    },
}


@pytest.mark.parametrize("layout", UNUSED_FIELDS)
def test_the_other_fields_of_the_public_files_change_nothing(tmp_path, layout):
    path = write_lines(tmp_path / "data.jsonl", [LAYOUTS[layout] | UNUSED_FIELDS[layout]] * 2)
    assert load_examples(path, answered=True) == [EXPECTED] * 2


def test_a_name_loads_through_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    records = [{**LAYOUTS["hub"], "answer": str(number)} for number in range(9)]
    write_lines(tmp_path / "set" / "validation.jsonl", records)
    monkeypatch.setitem(datasets.HUB, "hotpotqa", (str(tmp_path / "set"), None))
    three, five = (load_task("hotpotqa", TaskOptions(limit), words) for limit in (3, 5))
    assert three == five[:3] == load_task(f"hf:{tmp_path / 'set'}::validation", TaskOptions(3), words)
    assert three[0].passages == EXPECTED.passages
    with pytest.raises(DocumentError, match="Cannot load data set"):
        load_task(f"hf:{tmp_path / 'set'}::test", TaskOptions(), words)


def squad(count):
    """In the official layout. Each paragraph has two blocks of text, and one question."""
    paragraphs = [
        {
            "context": f"Ferry {n} is blue.\n\nIt leaves from pier{n}x.",
            "qas": [
                {"id": n, "question": f"Ferry {n}?", "answers": [{"text": f"pier{n}x", "answer_start": 9}]}
            ],
        }
        for n in range(count)
    ]
    return {"version": "1.1", "data": [{"title": "Ferries", "paragraphs": paragraphs}]}


def test_squads_layouts_give_the_same_example(tmp_path, caplog):
    (paragraph,) = (official := squad(1))["data"][0]["paragraphs"]
    row = {"title": "Ferries", "context": paragraph["context"], "question": "Ferry 0?"}
    row["answers"] = {"text": ["pier0x"], "answer_start": [9]}
    paragraph["qas"].append({"question": "Why?", "answers": [], "is_impossible": True})
    unanswerable = row | {"answers": {"text": [], "answer_start": []}}
    texts = [json.dumps(official), json.dumps(official, indent=2), json.dumps({"data": [row, unanswerable]})]
    for text in (*texts, f"{json.dumps(row)}\n{json.dumps(unanswerable)}"):
        caplog.clear()
        (tmp_path / "squad.json").write_text(text)
        assert load_examples(tmp_path / "squad.json", answered=True) == [
            Example("Ferry 0?", [Source(paragraph["context"], "Ferries")], ("pier0x",))
        ]
        assert "1 questions that are marked as unanswerable" in caplog.text


@pytest.mark.parametrize("data", [7, [7], [{"paragraphs": [{"context": "Text."}]}]])
def test_a_broken_squad_file_is_named(tmp_path, data):
    with pytest.raises(DocumentError, match="line 1: its `data` is not in SQuAD's layout"):
        load_examples(write_lines(tmp_path / "squad.json", [{"data": data}]))


def test_one_hop_questions_are_sampled_and_get_distractors(tmp_path):
    name = str(write_lines(tmp_path / "squad.json", [squad(30)]))
    examples = load_task(name, TaskOptions(12, distractors=3), words)
    assert examples[:5] == load_task(name, TaskOptions(5, distractors=3), words)
    assert [e.question for e in examples] != [f"Ferry {n}?" for n in range(12)]
    places = [[e.answers[0] in passage.text for passage in e.passages] for e in examples]
    assert {(len(own), sum(own)) for own in places} == {(4, 1)}
    assert len({own.index(True) for own in places}) > 2


@pytest.mark.parametrize(
    "marks",
    [
        {"supporting_facts": [["c", 0], ["e", 1]]},
        {"supporting_facts": {"title": ["e", "c"], "sent_id": [0, 0]}},
        {
            "paragraphs": [
                {"title": t, "paragraph_text": f"Text {t}{t}.", "is_supporting": t in "ce"} for t in "abcde"
            ]
        },
        {"answer": ["cc", "EE"]},
    ],
)
def test_a_short_context_loses_its_distractors_first(tmp_path, marks, caplog):
    record = {"question": QUESTION, "answer": "x", "context": [[t, [f"Text {t}{t}."]] for t in "abcde"]}
    name = str(write_lines(tmp_path / "data.jsonl", [record | marks]))
    for tokens, titles in ((9, "ace"), (1, "ce")):
        (example,) = load_task(name, TaskOptions(context_tokens=tokens), words)
        assert "".join(passage.title for passage in example.passages) == titles
        assert ("are longer than the context length" in caplog.text) == (tokens == 1)


def test_contexts_are_padded_cut_and_rechunked(tmp_path, caplog):
    records = [
        {"question": f"{n}?", "answer": "n", "passages": [f"Text {n} {p} has six words." for p in "ab"]}
        for n in range(9)
    ]
    name = str(write_lines(tmp_path / "data.jsonl", records))
    (own,), (padded,) = (load_task(name, TaskOptions(1, tokens), words) for tokens in (None, 40))
    assert (len(padded.passages), [p for p in padded.passages if p in own.passages]) == (6, own.passages)
    assert not caplog.text
    assert load_task(name, TaskOptions(1, 7), words)[0].passages == own.passages[:1]
    assert "1 questions lost distractors" in caplog.text

    (chunked,) = load_task(name, TaskOptions(1, 40, 20), words)
    assert [words(passage.text) for passage in chunked.passages] == [18, 18]


@pytest.mark.parametrize("task", generated.TASKS)
def test_generated_tasks_hide_their_answers_in_a_context_of_the_given_length(task):
    examples = load_task(task, TaskOptions(5, 900), words)
    assert (
        examples[:2]
        == load_task(task, TaskOptions(2, 900), words)
        != load_task(task, TaskOptions(2, 900, seed=1), words)
    )
    for example in examples:
        context = " ".join(passage.text for passage in example.passages)
        assert 900 <= words(context) < 1100
        assert all(needle in context and needle not in example.question for needle in example.needles)
        assert scores.grade(example.answers[0], example)["found"] == 1


@pytest.mark.parametrize(
    ("text", "answers", "expected"),
    [
        ("The Marigold Tern!", ["marigold tern"], {"f1": 1, "exact_match": 1, "rouge_l": 0.8, "found": 1}),
        ("It is in Rome", ["Milan", "Rome"], {"f1": 0.4, "exact_match": 0, "rouge_l": 0.4, "found": 1}),
        ("Yes it is", ["yes"], {"f1": 0, "exact_match": 0, "rouge_l": 0.5, "found": 1}),
        ("I do not know", ["no"], {"f1": 0, "exact_match": 0, "rouge_l": 0, "found": 0}),
        ("", ["Rome"], {"f1": 0, "exact_match": 0, "rouge_l": 0, "found": 0}),
    ],
)
def test_scores(text, answers, expected):
    graded = scores.grade(text, Example("?", [], tuple(answers)))
    assert graded == pytest.approx(expected | {"score": expected["f1"], "stale": 0})


@pytest.mark.parametrize(
    ("text", "gold", "language", "f1"),
    [
        ("一架钢琴。", "一架钢琴", "zh", 1),
        ("钢琴", "一架钢琴", "zh", 2 / 3),
        ("„Die Mühle“", "der Mühle", "de", 1),
    ],
)
def test_scores_suit_the_script(text, gold, language, f1):
    graded = scores.grade(text, Example("?", [], (gold,), language=language))
    assert (graded["f1"], graded["rouge_l"]) == pytest.approx((f1, f1))


@pytest.mark.parametrize(
    ("text", "right", "stale"), [("1500.", 1, 0), ("150 dollars", 0, 1), ("11500.5", 0, 0)]
)
def test_a_value_counts_only_as_a_whole(text, right, stale):
    graded = scores.grade(text, Example("?", [], ("1500",), ("1500",), stale="150"))
    assert (graded["score"], graded["stale"]) == (right, stale)


def test_a_files_name_or_script_gives_its_language(tmp_path):
    def language(name, question):
        record = {"question": question, "answer": "a", "passages": ["p"]}
        return datasets.load_examples(write_lines(tmp_path / name, [record]))[0].language

    assert [language("a.de.jsonl", "Wer?"), language("b.jsonl", "谁？"), language("c.jsonl", "Who?")] == [
        "de",
        "zh",
        "en",
    ]


def test_tatqa_gives_its_table_and_paragraphs_to_each_question_that_has_a_span(tmp_path, caplog):
    questions = [
        {"question": "Sales in 2019?", "answer": ["$5"], "answer_type": "span"},
        {"question": "By how much?", "answer": 2, "answer_type": "arithmetic"},
    ]
    record = {
        "table": {"table": [["", "2019"], ["Sales", "$5"]]},
        "paragraphs": [{"text": "Up."}],
        "questions": questions,
    }
    (example,) = datasets.load_examples(write_lines(tmp_path / "tat.jsonl", [record]))
    assert ([p.text for p in example.passages], example.answers) == (
        ["|  | 2019 |\n| Sales | $5 |", "Up."],
        ("$5",),
    )
    assert "1 questions that need arithmetic" in caplog.text
    with pytest.raises(DocumentError, match="line 1: it is not in TAT-QA's layout"):
        datasets.load_examples(write_lines(tmp_path / "bad.jsonl", [record | {"table": []}]))


@pytest.mark.parametrize(
    ("name", "arguments", "right"),
    [
        ("go", {"loc": "new york,NY"}, 1),
        ("go", {"loc": "New York, NY", "seats": 2}, 1),
        ("go", {"loc": "New York, NY", "seats": 3}, 0),
        ("go", {"location": "New York, NY"}, 0),
        ("stay", {"loc": "New York, NY"}, 0),
    ],
)
def test_a_call_is_judged_as_bfcl_judges_it(tmp_path, name, arguments, right):
    record = {
        "question": [[{"role": "user", "content": "To New York."}]],
        "function": [
            {"name": "go", "parameters": {"type": "dict", "properties": {"type": {"type": "float"}}}}
        ],
        "ground_truth": [{"go": {"loc": ["New York, NY"], "seats": ["", 2]}}],
    }
    (example,) = datasets.load_examples(write_lines(tmp_path / "calls.jsonl", [record]))
    assert example.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"type": {"type": "number"}},
    }
    call = json.dumps({"name": name, "arguments": arguments})
    assert scores.grade(f"<tool_call>\n{call}\n</tool_call>", example)["score"] == right


@pytest.mark.parametrize(
    "task", ["look-alikes", "look-alikes-tuning", "edits", "edits-tuning", "tables", "roles", "roles-tuning"]
)
def test_a_drawn_task_has_its_answer_in_a_passage_and_not_in_the_question(task):
    for example in load_task(task, TaskOptions(60), words):
        context = " ".join(passage.text for passage in example.passages)
        assert example.answers[0] in context
        assert [scores.grade(text, example)["found"] for text in (*example.answers, example.question)] == [
            1,
            0,
        ]
        assert (
            not example.known
            or len({p.text for p in example.known} - {p.text for p in example.passages}) == 1
        )


def test_kl_is_summed_and_runs_from_the_reference():
    reference, other = torch.tensor([[1.0, 0.0]] * 3).log(), torch.tensor([[0.5, 0.5]] * 3).log()
    assert scores.kl(reference, other) == pytest.approx(3 * math.log(2))


def test_intervals_are_paired():
    values = [float(number**2) for number in range(1, 101)]
    assert scores.difference([value + 1 for value in values], values) == pytest.approx((1, 1, 1))
    assert scores.quotient([2 * value for value in values], values) == pytest.approx((2, 2, 2))
    assert scores.quotient(values, [0.0] * 100) is None
    # A fair coin's standard error over 100 throws is 0.05.
    assert scores.bootstrap([0.0, 1.0] * 50) == pytest.approx((0.5, 0.4, 0.6), abs=0.011)


TURNS = [{"role": "user", "content": "Tell me of the Tern."}, {"role": "assistant", "content": "A ferry."}]
ALONE = {"question": "Who is her captain?", "answers": ["Ysolde"], "passages": ["Ysolde commands the Tern."]}


@pytest.mark.parametrize(
    "chat",
    [
        {"history": [["Tell me of the Tern.", "A ferry."]]},
        {"chat_history": "User: Tell me of the Tern."},
        {"verlauf": TURNS},
        {"question": [TURNS[:1], TURNS[:1]], "function": [{"name": "f"}], "ground_truth": [{"f": {}}]},
    ],
    ids=lambda chat: next(iter(chat)),
)
def test_a_record_with_other_turns_of_a_chat_is_refused_by_the_fields_name(tmp_path, chat):
    (path := tmp_path / "chats.jsonl").write_text(f"{json.dumps(ALONE)}\n{json.dumps(ALONE | chat)}")
    with pytest.raises(DocumentError, match=f"line 2: its `{next(iter(chat))}` holds other turns"):
        load_examples(path)


def test_a_chat_with_no_other_turn_is_a_question_like_any_other(tmp_path):
    record = ALONE | {"history": [], "messages": [{"role": "user", "content": ALONE["question"]}]}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    assert [example.question for example in load_examples(path)] == [ALONE["question"]]
