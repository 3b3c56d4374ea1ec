import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from helpers import QUESTION, A, B, output_of, python
from qcfuse.generation import ends_in_a_loop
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


@pytest.fixture
def indexed(cli, tiny, docs, store):
    """Runs a command on a store that has `docs`."""
    cli("index", docs, "--store", store, "--model", tiny())
    return lambda *arguments: cli(*arguments, "--store", store)[1:]


def test_ask_reads_an_edited_file_again(indexed, docs, caplog):
    (docs / "refunds.txt").write_text("Refunds are paid within six days at the harbour office.\n")
    for is_edited in (True, False):
        answer, errors = indexed("ask", "When are refunds paid?", "--max-tokens", 1, "--json")
        assert ("six days" in answer["sources"][0]["text"], "ten days" in str(answer)) == (True, False)
        assert ("refunds.txt has changed" in errors, answer["stats"]["chunk_misses"]) == (is_edited, 0)
    assert "earlier text" not in caplog.text


@pytest.mark.parametrize("command", [["ask", "--max-tokens", 1], ["search"]])
def test_a_file_that_is_gone_or_has_become_unreadable_is_named(indexed, docs, caplog, command):
    (docs / "refunds.txt").unlink()
    (docs / "pets.md").write_bytes(bytes(range(256)) * 4)
    indexed(*command, "When are refunds paid?")
    assert "refunds.txt is gone, or cannot be read, so this is from its earlier text" in caplog.text
    assert "pets.md has changed since it was indexed, so this is from its earlier text" in caplog.text
    assert "tern.md" not in caplog.text


def test_ask_ends_an_answer_that_only_repeats_itself(cli, tiny, docs, store, tmp_path, caplog):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    for name in tensors:  # Each token then decides the next, whatever came before.
        tensors[name] *= "o_proj" not in name
    save_file(tensors, weights, {"format": "pt"})
    asking = "ask", QUESTION, "--docs", docs, "--store", store, "--model", weights.parent, "--json"
    answer = cli(*asking)[1]
    assert (len(answer["token_ids"]) < 1000, answer["finish_reason"]) == (True, "length")
    assert "kept repeating itself" in caplog.text
    more = len(answer["token_ids"]) + 5
    assert len(cli(*asking, "--max-tokens", more)[1]["token_ids"]) == more


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [([1] * 255, False), ([2, *[1] * 256], True), ([*range(99)] * 3, False), ([7, *[*range(99)] * 4], True)],
)
def test_what_counts_as_a_loop(tokens, loops):
    assert (ends_in_a_loop(tokens), ends_in_a_loop([*tokens, -1])) == (loops, False)


def test_ask_says_first_when_nothing_matches_well(indexed):
    output, _ = indexed("ask", "What is the capital of Peru?", "--max-tokens", 1)
    assert (output.startswith("Nothing in the store matches"), "Sources" in output) == (True, False)
    answer, errors = indexed("ask", "What is the capital of Peru?", "--max-tokens", 1, "--json")
    assert (len(answer["sources"]), "Nothing in the store matches" in errors) == (3, True)
    output, _ = indexed("ask", QUESTION, "--max-tokens", 1)
    assert ("Nothing in the store" in output, "Sources" in output) == (False, True)


def test_search_says_so_too_unless_a_code_matches(indexed, docs):
    (docs / "pets.md").write_text(f"{'Dogs travel free, but they must stay on a lead. ' * 12}See QX-4021.")
    indexed("index", docs)
    for code, matches in (("QX4021", True), ("QX-4022", False)):
        sources, errors = indexed("search", f"Which transistor replaces {code}?", "--json")
        assert (max(own["score"] for own in sources) < 0.2, "Nothing" not in errors) == (True, matches)
