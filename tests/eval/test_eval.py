"""`qcfuse eval` and the paper's script, on a tiny model."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from helpers import PLUGIN, QUESTION, ROOT, A, B, C, kv_files, stock_model
from qcfuse.example import Example
from qcfuse.fusion.registry import methods
from qcfuse.prompt.messages import as_sources
from qcfuse.query import Query, as_messages
from qcfuse_eval.quality.journal import open_journal
from qcfuse_eval.quality.trials import TrialRunner
from qcfuse_eval.quality.variants import QuestionFormatter

FILES = {"results.jsonl", "settings.json", "summary.json", "report.md", "journal"}
FILES |= {f"quality-by-{axis}.{kind}" for axis in ("ratio", "cost", "ttft") for kind in ("png", "pdf")}
FILES |= {"paper.png", "paper.pdf", "summary.csv", "summary.tex"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def trials(monkeypatch):
    """The methods that have been run, in order."""
    ran, trial = [], TrialRunner._trial
    monkeypatch.setattr(TrialRunner, "_trial", lambda *a: ran.append(a[2].name) or trial(*a))
    return ran


@pytest.fixture
def evaluate(cli, tiny, data, out):
    def run(*options, expect=0):
        common = ["--model", tiny(), "--dtype", "float32", "--max-tokens", 3, "--out", out, "--json"]
        status, summary, errors = cli("eval", data, *common, *options)
        assert status == expect, errors
        return errors if expect else summary

    return run


def rows_of(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def test_a_run_reports_every_method_against_full_prefill(evaluate, out, data):
    summary = evaluate(
        "multi-key", "--context-tokens", 200, "--methods", "all,qcfuse@1,qcfuse@0.3", "--limit", 2
    )
    assert {path.name for path in out.iterdir()} == FILES
    assert list(summary) == ["pooled", str(data), "multi-key"]
    lines = {(line["method"], line["ratio"]): line for line in summary["pooled"]}
    assert {method for method, _ in lines} == {*methods(), "qcfuse@0.3"}
    assert (lines["qcfuse", 0.3]["unfused"], lines["qcfuse@0.3", 0.3]["unfused"]) == (0.5, 0)
    assert all(f"`{method}`" in (out / "report.md").read_text() for method in methods())
    assert len(rows_of(out)) == 4 * len(lines)

    exact, fused, blend, reuse = (
        lines[k] for k in [("qcfuse", 1), ("qcfuse@0.3", 0.3), ("cacheblend", 0.3), ("reuse", 0)]
    )
    assert (exact["kl"][0] < 1e-4 < fused["kl"][0], exact["same"], exact["f1_change"]) == (
        True,
        1,
        [0, None, None],
    )
    assert fused["recomputed_tokens"] == blend["recomputed_tokens"]
    assert (
        reuse["rows"] + fused["recomputed_tokens"] < fused["rows"] < blend["rows"] < lines["full", 1]["rows"]
    )
    settings = json.loads((out / "settings.json").read_text())
    assert (settings["methods"]["qcfuse"]["critical_layers"], settings["limit"]) == ([2], 2)
    assert settings["versions"]["torch"] == torch.__version__.partition("+")[0]


@pytest.mark.parametrize("system", ["Be brief.", C * 3])
def test_at_ratio_1_every_method_has_full_prefills_rows(evaluate, out, system, monkeypatch):
    prefixes, finish = [], QuestionFormatter.text
    monkeypatch.setattr(
        QuestionFormatter, "text", lambda *a: prefixes.append(a[1].prefill.cached_prefix) or finish(*a)
    )
    evaluate("--methods", "qcfuse,epic,shuffled", "--ratios", 1, "--system", system, "--limit", 1)
    full, probing, epic, shuffled = (row["rows"] for row in rows_of(out))
    assert full == epic == shuffled < probing < full + 60
    assert system != C * 3 or (len(set(prefixes)), prefixes[0] > 64) == (1, True)


def test_at_equal_cost_selection_is_paid_for_with_recomputed_tokens(evaluate, out):
    evaluate("--methods", "qcfuse,cacheblend,epic", "--ratios", 0.7, "--equal", "cost", "--limit", 1)
    full, *fused = rows_of(out)
    assert [row["rows"] for row in fused] == pytest.approx([0.7 * full["rows"]] * 3, abs=1.5)
    assert fused[1]["recomputed_tokens"] < fused[0]["recomputed_tokens"] < fused[2]["recomputed_tokens"]
    assert all(len(row["recomputed_positions"]) == row["recomputed_tokens"] for row in fused)


def test_passages_can_be_pasted_into_the_prompt_and_found(evaluate, out):
    evaluate("--methods", "qcfuse,epic@1", "--context", "find", "--limit", 1)
    full, fused, exact = rows_of(out)
    assert (fused["unfused"], fused["rows"] < full["rows"], fused["kl"] > 1e-4 > exact["kl"]) == (
        0,
        True,
        True,
    )


@pytest.mark.slow
def test_trust_runs_every_kind_of_task_and_gives_a_verdict_on_each(cli, tiny, data, out):
    status, lines, _ = cli("trust", data, "--model", tiny(), "--limit", 1, "--out", out, "--json")
    unfused = {task: line["unfused"] for task, line in lines.items() if task not in ("pooled", "sample")}
    fused = dict.fromkeys(["look-alikes", "edits", "tables", "german", "chinese", str(data)], 0)
    assert (status, unfused) == (0, {"tools": 1, **fused})
    assert [lines[task]["kl"][0] < 1e-4 for task in ("look-alikes", "tools", "edits")] == [False, True, False]
    assert [lines[task]["verdict"] for task in ("tools", "edits")] == [
        "never fused",
        "full prefill fails too",
    ]


def test_a_short_answer_is_asked_for_in_the_datas_language_or_the_users_words(rag):
    prompts = rag._runtime.prompts
    assert (
        QuestionFormatter(prompts, None, short=True).messages(Example("谁？", [], ("",), language="zh"))[-1][
            "content"
        ]
        == '答案是"'
    )
    own = QuestionFormatter(prompts, None, short=True, instruction="Kort.", opening="Svar: ").messages(
        Example("Hvem?", [], ("",), language="no")
    )
    assert [message["content"] for message in own[1:]] == ["Hvem? Kort.", 'Svar: "']


def test_controls_and_short_answers_are_reported(evaluate, out, data, caplog):
    lines = evaluate("--answers", "short", "--limit", 2)[str(data)]
    assert [(line["method"], line["encoding"]) for line in lines[3:]] == [
        ("cacheblend", "bare"),
        ("cacheblend:encoding=primed", "primed"),
        ("shuffled", None),
        ("no-context", None),
    ]
    full, *_, shuffled, blind = rows_of(out)[:7]
    assert (shuffled["prompt_tokens"], shuffled["kl"] > 1e-4) == (full["prompt_tokens"], True)
    assert blind["prompt_tokens"] < full["prompt_tokens"] - full["context_tokens"] + 1
    assert "too low to compare" in caplog.text
    report = (out / "report.md").read_text()
    assert all(text in report for text in ("cut short", "need the passages", "The first answers", QUESTION))
    assert (out / "quality-by-cost.pdf").read_bytes().startswith(b"%PDF")


def test_a_short_answer_is_begun_for_the_model_and_ends_at_its_quote(rag):
    prompts = rag._runtime.prompts
    wording = QuestionFormatter(prompts, None, short=True)
    query = Query.of(wording.messages(Example(QUESTION, [], ("",))), passages=[A], max_tokens=1)
    generation = rag._runtime.generate(query)
    text = prompts.tokenizer.decode(generation.finish().prompt_token_ids)
    assert (f"{QUESTION} Answer in a few words." in text, text.endswith('The answer is "')) == (True, True)
    assert {*prompts.text_tokens('"'), *prompts.end_tokens} <= wording.end_tokens
    ending = replace(
        query, max_tokens=9, scored=(5,), sampling={"end_tokens": {generation.generated[0].token}}
    )
    generation = rag._runtime.generate(ending)
    assert (generation.finish().finish_reason, len(generation.scored)) == ("stop", 1)


def test_the_gold_answer_is_scored_as_stock_transformers_scores_it(rag, tiny):
    gold = (5, 300, 17, 40)
    for method, scored in (("full", gold), ("qcfuse", gold), ("qcfuse", gold[:1])):
        query = Query(
            messages=as_messages(QUESTION, None),
            passages=as_sources([A, B]),
            method=method,
            ratio=1,
            max_tokens=2,
            scored=scored,
        )
        stream = rag._runtime.generate(query)
        tokens = torch.tensor([[*stream.finish().prompt_token_ids, *scored[:-1]]])
        expected = stock_model(tiny())(tokens).logits[0, -len(scored) :].log_softmax(-1)
        torch.testing.assert_close(stream.scored, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_run_resumes_and_shares_its_reference(evaluate, trials, out):
    evaluate("--methods", "qcfuse", "--limit", 2)
    before = rows_of(out)
    journal = out / "journal" / "trials.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])  # As a kill within the last write leaves it.
    trials.clear()
    evaluate("--methods", "qcfuse,epic")
    assert sorted(trials) == ["epic"] * 3 + ["full"] + ["qcfuse"] * 2
    assert rows_of(out)[:2] == before[:2]
    trials.clear()
    evaluate("--methods", "epic,qcfuse")
    assert trials == []


@pytest.mark.slow
@pytest.mark.slow
def test_changed_settings_data_or_code_are_run_again(evaluate, trials, data, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(PLUGIN.read_text())

    def ran(*options):
        trials.clear()
        evaluate("--limit", 1, "--plugin", plugin, "--methods", "shortest", *options)
        return trials

    assert ran() == ["full", "shortest"]
    assert ran("--ratios", 0.4) == ["shortest"]
    assert ran("--kv-dtype", "int8") == ["shortest"]
    assert ran("--system", "Be long.") == ["full", "shortest"]
    assert ran("--chunk-tokens", 100) == ["full", "shortest"]
    plugin.write_text(PLUGIN.read_text().replace("* context.tokens", "* context.positions"))
    assert ran() == ["shortest"]
    data.write_text(data.read_text().replace('["Ysolde', '["Isolde'))
    assert ran() == ["full", "shortest"]


def test_methods_share_chunk_kv(evaluate, store):
    evaluate("--methods", "all", "--store", store, "--limit", 2)
    assert len(kv_files(store)) == 2 * 3, "three passages, each primed and bare"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "magic"], "no method 'magic'"),
        (["--ratios", "0.1,lots"], "Give numbers"),
        (["--methods", "qcfuse@2"], "from 0 to 1"),
        (["--tier", "tape"], "no tier 'tape'"),
        (["missing.json"], "no file or data set 'missing.json'"),
        (["multi-key", "--context-tokens", 5000], "multi-key, question 1: The prompt has"),
    ],
)
def test_a_mistake_is_named(evaluate, options, message):
    assert message in evaluate(*options, expect=2)


def test_kv_that_does_not_fit_is_an_error_and_not_a_slow_result(evaluate, open_rag, store):
    open_rag(disk_budget=1000).close()
    assert "disk budget" in evaluate("--store", store, expect=2)


def test_two_runs_cannot_share_a_folder(evaluate, out):
    with open_journal(out):
        assert "Another run" in evaluate(expect=2)


@pytest.mark.slow
def test_the_papers_script_runs_and_goes_on_past_a_missing_model(tiny, data, out, tmp_path):
    model, command = tiny("qwen3"), Path(sys.executable).with_name("qcfuse")
    environment = {**os.environ, "MODELS": f"{tmp_path} {model}", "DATA": str(data), "QCFUSE": str(command)}
    turns = [{"role": role, "content": "Who?"} for role in ("user", "assistant", "user")]
    (chats := tmp_path / "chats.json").write_text(
        json.dumps({"messages": turns, "answer": "Ann", "passages": [C]})
    )
    environment |= {"MTRAG": str(chats), "THINKERS": str(model), "RATIOS": "0.1,0.5"}
    script = [ROOT / "scripts" / "paper", out, "--limit", "1", "--max-tokens", "2"]
    done = subprocess.run(script, env=environment, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "'meetings' is left out" in done.stderr) == (2, True)
    for name, setting in {"chats": ("answers", "long"), "thinking": ("think", True)}.items():
        assert setting in json.loads((out / f"{model.name}-{name}" / "settings.json").read_text()).items()
    rows = rows_of(out / model.name)
    assert {row["method"] for row in rows} == methods().keys()
    ours = [(row["ratio"], row["by_default"]) for row in rows if row["method"] == "qcfuse"]
    assert ours == [(0.3, True), (0.1, False), (0.5, False)]
