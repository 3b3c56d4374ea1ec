import json

import pytest

from helpers import QUESTION, A, B, output_of, python
from qcfuse_eval.data.datasets import load_examples


def test_index_ask_and_info(cli, tiny, docs, store):
    status, output, errors = cli("index", docs, "--store", store, "--model", tiny(), "--kv-dtype", "float16")
    assert (status, "3 added" in output, "of a budget" in errors) == (0, True, True)

    status, answer, _ = cli("ask", QUESTION, "--store", store, "--top-k", 2, "--max-tokens", 4, "--json")
    assert (status, answer["stats"]["chunk_hits"], len(answer["token_ids"])) == (0, 2, 4)
    assert answer["sources"][0]["path"].endswith("tern.md")

    status, info, _ = cli("store", "info", "--store", store, "--json")
    assert (info["documents"], info["chunks"], info["kv_entries"], info["model"]) == (3, 3, 3, str(tiny()))
    assert "kv entries     3" in cli("store", "info", "--store", store)[1]


def test_ask_indexes_first_and_prints_sources_and_stats(cli, tiny, docs, store):
    status, output, _ = cli(
        "ask", QUESTION, "--docs", docs, "--store", store, "--model", tiny(), "--max-tokens", 4
    )
    assert status == 0
    assert all(part in output for part in ("tern.md", "First token in", "3 chunk hits", "cut short"))


def test_precompute(cli, tiny, store, tmp_path):
    file = tmp_path / "passages.jsonl"
    file.write_text(f"{json.dumps(A)}\n\n{json.dumps({'text': B, 'title': 'Ysolde'})}\n")
    results = [cli("precompute", file, "--store", store, "--model", tiny(), "--json")[1] for _ in range(2)]
    assert results == [{"passages": 2, "encoded": 2}, {"passages": 2, "encoded": 0}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["index", "nowhere"], "nowhere does not exist"),
        (["ask", "Why?"], "no store at"),
        (["ask", ""], "question is empty"),
        (["ask", "Why?", "--ratio", "2"], "ratio is 2.0"),
        (["ask", "Why?", "--docs", ".", "--method", "magic"], "no method 'magic'"),
        (["store", "info"], "no store at"),
        (["precompute", "broken.jsonl"], "line 2 is not valid JSON"),
        (["precompute", "wrong.jsonl"], "wrong.jsonl, line 1: The passage has no text"),
        (["bench", "ttft", "--data", "wrong.jsonl"], "wrong.jsonl, line 1: it has no 'question'"),
    ],
)
def test_a_mistake_exits_2_with_a_short_message(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jsonl").write_text('"fine"\n{"text": \n')
    (tmp_path / "wrong.jsonl").write_text('{"body": "x"}\n')
    status, output, errors = cli(*arguments, "--json")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (tmp_path / ".qcfuse").exists()


def test_help_does_not_import_torch():
    code = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "from qcfuse.cli import main; main()"
    )
    assert output_of(python(code, "ask", "--help")).endswith("False\n")


@pytest.mark.parametrize(
    "layout",
    [
        {"context": [["Tern", ["One.", " Two."]]]},
        {"context": {"title": ["Tern"], "sentences": [["One.", "Two."]]}},
        {"paragraphs": [{"title": "Tern", "paragraph_text": "One. Two."}]},
        {"ctxs": [{"title": "Tern", "text": "One. Two."}]},
        {"passages": [{"title": "Tern", "text": "One. Two."}]},
    ],
)
def test_benchmark_data_comes_in_its_authors_layouts(tmp_path, layout):
    (tmp_path / "data.json").write_text(json.dumps([{"question": "Why?", **layout}]))
    (example,) = load_examples(tmp_path / "data.json")
    assert (example.question, example.passages[0].title, example.passages[0].text) == (
        "Why?",
        "Tern",
        "One. Two.",
    )
