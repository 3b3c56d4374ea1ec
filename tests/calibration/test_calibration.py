"""`qcfuse calibrate`, on a tiny model."""

import json
import random
from functools import partial
from itertools import cycle

import pytest
import torch

from helpers import QUESTION, A, B, kv_files
from qcfuse import Source, StoreError
from qcfuse.calibration import calibrator
from qcfuse.calibration.data import make_up_example, pool_passages
from qcfuse.calibration.fit import TrainingExample, fit_ranker, sensitivity
from qcfuse.cli.evaluate import ANSWER_TOKENS
from qcfuse.engines.embedded.decode import extend
from qcfuse.example import Example
from qcfuse.model_profile import load_profile
from qcfuse.models.spec import ModelSpec
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.data.sample import CORPUS


@pytest.fixture(autouse=True)
def _short_prompts(monkeypatch):
    monkeypatch.setattr(calibrator, "_FITTED_TOKENS", (600,))
    monkeypatch.setattr(calibrator, "_CHECKED_TOKENS", (500,))
    monkeypatch.setattr(calibrator, "_SHORT_ANSWERS", (True, False))


@pytest.fixture
def run(cli, tiny, store):
    def run(*options, expect=0):
        common = ["--store", store, "--model", tiny(), "--dtype", "float32", "--prompts", 2, "--limit", 3]
        status, result, errors = cli("calibrate", *common, "--json", *options)
        assert status == expect, errors
        return errors if expect else result

    return run


@pytest.fixture
def seen(monkeypatch):
    """The texts that were fitted on, and those that were checked on."""
    texts = {"fit": set(), "questions": set()}
    for step, own in texts.items():
        original = getattr(calibrator.Calibrator, step)

        def watched(self, passages, *others, own=own, original=original):
            own.update(passage.text for passage in passages)
            return original(self, passages, *others)

        monkeypatch.setattr(calibrator.Calibrator, step, watched)
    return texts


@pytest.mark.slow
def test_it_needs_no_questions_and_fits_on_no_tenant_that_is_not_named(run, open_rag, seen, tmp_path):
    (tmp_path / "theirs.jsonl").write_text(
        "\n".join(json.dumps({"text": f"Secret {n}. {A}"}) for n in range(15))
    )
    with open_rag() as rag:
        rag.add(CORPUS, precompute=False)
        rag.add(tmp_path / "theirs.jsonl", tenant="acme", precompute=False)
    result = run("--ratios", 0.3)
    assert (result["metric"], result["tolerance"]) == (
        "typical_kl",
        result["typical_kl_by_correction"]["none"],
    )
    assert (len(seen["fit"]) > 12, seen["fit"] & seen["questions"]) == (True, set())
    assert not any("Secret" in text for texts in seen.values() for text in texts)
    seen["fit"].clear()
    run("--tenant", "acme", "--ratios", 0.3, "--limit", 1)
    assert all("Secret" in text for text in seen["fit"])


@pytest.mark.slow
@pytest.mark.parametrize("design", ["gpt-oss", "gemma4", "deepseek", "qwen3.5", "granite-h"])
def test_it_fits_a_model_of_another_design(run, tiny, data, open_rag, design):
    result = run("--model", tiny(design), "--data", data, "--ratios", 0.5, "--tolerance", 1000)
    rag = open_rag(tiny(design))
    assert len(result["layer_shares"]) == rag._runtime.spec.layers
    assert len(result["typical_kl_by_correction"]) > 1
    assert rag.ask(QUESTION, passages=[A, B], max_tokens=1).stats.ratio == 0.5


def test_a_score_on_made_up_questions_is_against_full_prefills_answer(run, monkeypatch):
    monkeypatch.setattr("qcfuse_eval.quality.calibration._ANSWER_TOKENS", ANSWER_TOKENS)
    full, *_ = run("--metric", "f1", "--ratios", 1, "--prompts", 1, "--limit", 1)["lines"]
    assert full["f1"] == 1


def test_it_fits_on_real_questions_too_but_never_on_those_that_check_it(run, data, monkeypatch):
    asked, fit = [], calibrator.fit

    def noted(engine, groups):
        asked.extend(request for group in groups[1:] for request in group)
        return fit(engine, groups)

    monkeypatch.setattr(calibrator, "fit", noted)
    rows = [{"question": f"Who is {n}?", "answer": "Ann " * n, "passages": [A, B]} for n in (1, 9)]
    data.write_text("\n".join(map(json.dumps, rows)))
    both = ("--questions", data, "--data", data, "--prompts", 1, "--ratios", 1)
    run(*both, "--limit", 1)
    assert [len(request.scored) >= 9 for request in asked] == [True, True], "the second, short and free"
    assert "apart from those that --data checks on" in run(*both, expect=2)


def test_pooled_questions_share_a_long_context_and_each_is_asked_once():
    examples = [Example(str(n), [Source(f"Own {n}."), Source("Shared.")]) for n in range(7)]
    groups = list(pool_passages(examples, cycle((0, 6)), lambda _: 1))
    assert [len(group) for group in groups] == [1, 3, 1, 2]
    assert sorted(own.question for group in groups for own in group) == list("0123456")
    for group in groups:
        wanted = sorted(["Shared.", *(f"Own {own.question}." for own in group)])
        assert all(sorted(passage.text for passage in own.passages) == wanted for own in group)


def test_made_up_questions_share_their_passages_in_other_orders(rag):
    passages = [Source(f"Notice {n}. {A}") for n in range(100)]
    examples = calibrator.Calibrator(rag._runtime.engine, rag._runtime.prompts, None, None, None).questions(
        passages, 5
    )
    orders = [tuple(passage.text for passage in example.passages) for example in examples]
    assert (len(orders), len(set(orders)), len(set(map(frozenset, orders)))) == (5, 5, 2)


@pytest.mark.parametrize("kept", [True, False])
def test_a_correction_is_kept_only_if_it_helps(run, store, data, open_rag, monkeypatch, kept):
    lines = calibrator.Calibrator._lines

    def measured(self, examples, methods):
        full, *fused = lines(self, examples, methods)
        factor = 1 if "corrected=false" in methods[0][0] else 0.01 if kept else 100
        return [full, *(line | {"typical_kl": factor * line["typical_kl"]} for line in fused)]

    monkeypatch.setattr(calibrator.Calibrator, "_lines", measured)
    monkeypatch.setattr("qcfuse.request._SHORT_CONTEXT_TOKENS", 0)
    result = run("--data", data, "--ratios", 0.1, "--tolerance", 1000)
    assert (bool(result["correction"]), len(list(store.glob("correction-*")))) == (kept, kept)
    rag = open_rag()
    ratios = [rag.ask(QUESTION, passages=[A, B], method=m, max_tokens=1).stats for m in ("qcfuse", "epic")]
    shares = [stats.recomputed_tokens / stats.context_tokens for stats in ratios]
    assert shares == pytest.approx([0.1, 0.3 if kept else 0.1], abs=0.01)


def test_a_calibration_that_fails_leaves_the_store_as_it_was(run, store, data):
    data.write_text(json.dumps({"question": QUESTION, "answer": "x", "passages": [A * 200]}))
    assert "leaves no room" in run("--data", data, expect=2)
    assert [*store.glob("correction-*"), *store.glob("profile-*")] == []


def test_a_mistake_is_named(run, tmp_path):
    (tmp_path / "little.txt").write_text(A)
    assert "1 distinct passages" in run("--text", tmp_path / "little.txt", expect=2)
    assert "does not exist" in run("--text", tmp_path / "absent", expect=2)
    assert "not both" in run("--text", CORPUS, "--tenant", "acme", expect=2)
    assert "no documents" in run("--tenant", "acme", expect=2)


def test_it_sets_the_stores_defaults(run, cli, tiny, store, data, open_rag, caplog):
    def calibrate(tolerance, ratios="0.9,0.35,1"):
        return run("--data", data, "--ratios", ratios, "--tolerance", tolerance)

    assert (calibrate(0, "0.35")["ratio"], "None of the ratios" in caplog.text) == (1, True)
    strict = calibrate(1e-4)
    assert [line["ratio"] for line in strict["lines"][1:]] == [0.35, 0.9, 1]
    result = calibrate(strict["lines"][1]["kl"][0] + 1e-6)
    assert (result["ratio"], len(result["layer_shares"]), kv_files(store)) == (0.35, 4, [])
    assert all(0 < share < 1 for share in result["layer_shares"])
    assert (store / "calibration" / "layers.png").exists()

    (layer,), rag = result["critical_layers"], open_rag()
    ask = partial(rag.ask, QUESTION, passages=[A, B], max_tokens=1)
    explicit = ask(method=f"qcfuse:sink_share=0:critical_layers={layer}", ratio=0.35)
    assert ask(method="qcfuse:sink_share=0").recomputed_positions == explicit.recomputed_positions
    assert open_rag(tiny("qwen3"))._runtime.profile.ratio != 0.35, "a profile is of one model"
    assert cli("store", "verify", "--store", store)[0] == 0

    (saved,) = store.glob("profile-*.json")
    saved.write_text('{"critical_layers": [99]}')
    with pytest.raises(StoreError, match="qcfuse calibrate"):
        open_rag()


def test_a_copy_of_a_known_model_gets_its_published_layer(tmp_path, store):
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))
    assert load_profile(StoreFolder(store), ModelSpec.find(str(tmp_path))).critical_layers == (14,)


@pytest.mark.parametrize("text", [A, "{x}", "渡し船は平日に二回出ます。" * 20, " "])
def test_a_made_up_answer_is_a_short_part_of_a_passage_in_any_script(text):
    for seed in range(20):
        (answer,) = make_up_example([Source(text)] * 2, random.Random(seed), short=True).answers
        assert (answer in text or answer == ".", 0 < len(answer) <= 50) == (True, True)


def test_recomputed_rows_carry_the_errors_before_them_to_the_answer(rag):
    model, prompt = rag._runtime.engine.model, list(range(10, 42))
    exact = model.kv_spec.pool(30, model.device)
    extend(model, exact, prompt[:30], 0)
    direct, through = (
        sensitivity(model, exact, prompt, (5, 6), torch.arange(20, end), {}) for end in (20, 22)
    )
    assert bool((direct > 0).all())
    torch.testing.assert_close(through[..., 22:], direct[..., 22:], rtol=1e-3, atol=0)
    torch.testing.assert_close(through[-1], direct[-1], rtol=1e-3, atol=0)
    assert not torch.allclose(through[0, :, :20], direct[0, :, :20], rtol=1e-2, atol=0)


@pytest.mark.parametrize("harm", [0.0, torch.inf, torch.nan])
def test_with_nothing_to_learn_there_is_no_ranker_and_a_warning_says_so(caplog, harm):
    assert fit_ranker([TrainingExample(torch.ones(3, 2), torch.full((3,), harm))], [1]) is None
    assert "No ranker was fitted" in caplog.text
