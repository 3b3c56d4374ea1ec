"""The fitted correction of cached KV: its features, its fit, and its way into a request."""

from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from helpers import QUESTION, SMALL_MODEL, A, B, C, assert_same_distribution, fit_correction, kv_files
from qcfuse import QueryAttention, model_profile
from qcfuse.calibration.fit import TrainingExample, fit_ranker
from qcfuse.engines.pipeline import Pipeline
from qcfuse.example import Example
from qcfuse.fusion import correction, probe
from qcfuse.fusion.correction import Correction, ranker_layers, token_features
from qcfuse.fusion.interface import KV
from qcfuse.prompt.messages import as_sources
from qcfuse.query import Query
from qcfuse.utils.hashing import digest
from qcfuse.utils.trace import Trace
from qcfuse_eval.data.datasets import sample_examples
from qcfuse_eval.quality.journal import Journal
from qcfuse_eval.quality.scores import kl
from qcfuse_eval.quality.trials import Conditions, TrialRunner
from qcfuse_eval.quality.variants import variants
from qcfuse_kernels import force_backend
from tiny import save_model

ASK = {"passages": [A, B, C], "max_tokens": 1, "top_logprobs": 5}


@pytest.fixture
def fitted(open_rag):
    """Opens the store, which has a correction that was fitted on the very passages of `ASK`."""
    with open_rag() as rag:
        fit_correction(rag._runtime, [[A, B, C]] * 9, ratio=0.1)
    return open_rag


def logprobs(rag, **options):
    generation = rag._runtime.generate(Query.of(QUESTION, scored=(5, 6, 7), **ASK | options))
    generation.finish()
    return generation.scored


def test_a_tokens_features_depend_only_on_what_comes_before_it():
    prompt = torch.randint(8, (60,), generator=torch.Generator().manual_seed(0))
    positions, offsets = torch.arange(10, 60), torch.arange(50) % 25
    whole = token_features(prompt, positions, offsets)
    torch.testing.assert_close(token_features(prompt[:40], positions[20:30], offsets[20:30]), whole[20:30])


def test_a_repeat_of_an_earlier_passage_differs_from_a_repeat_within_the_chunk_and_from_none():
    def last(*tokens):
        return tuple(token_features(torch.tensor(tokens), torch.tensor([5]), torch.tensor([3]))[0].tolist())

    assert len({last(8, 9, 1, 2, 8, 9), last(1, 2, 8, 9, 8, 9), last(1, 2, 3, 4, 8, 9)}) == 3
    assert last(1, 2, 3, 4, 8, 9) == last(7, 6, 5, 4, 8, 9)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_it_brings_fusion_nearer_to_full_prefill_from_the_same_entries(fitted, store, kv_dtype):
    rag = fitted(kv_dtype=kv_dtype)
    full, plain = logprobs(rag, method="full"), logprobs(rag, method="qcfuse:corrected=false", ratio=0)
    entries = kv_files(store)
    assert kl(full, logprobs(rag, ratio=0)) < 0.8 * kl(full, plain)
    assert kv_files(store) == entries


def test_ratio_1_and_the_other_methods_are_untouched(fitted, open_rag, tmp_path):
    rag, plain = fitted(), open_rag(store=tmp_path / "plain")
    assert_same_distribution(rag.ask(QUESTION, ratio=1, **ASK), rag.ask(QUESTION, method="full", **ASK))
    for method in ("qcfuse-paper", "qcfuse:encoding=bare", "qcfuse:corrected=false", "epic:encoding=primed"):
        assert_same_distribution(*(own.ask(QUESTION, method=method, **ASK) for own in (rag, plain)), 0)


@pytest.mark.parametrize("method", ["qcfuse", "epic:encoding=primed:corrected=true"])
def test_a_method_that_uses_it_gets_its_ratio_and_more_in_a_short_context(fitted, monkeypatch, method):
    rag = fitted()
    tokens = rag.ask(QUESTION, **ASK).stats.context_tokens
    for short, ratio in ((tokens // 2, 0.1), (2 * tokens, 0.2), (10 * tokens, 0.3)):
        monkeypatch.setattr("qcfuse.request._SHORT_CONTEXT_TOKENS", short)
        usual, asked = (rag.ask(QUESTION, method=method, ratio=own, **ASK).stats for own in (None, 0.1))
        assert usual.recomputed_tokens == round(ratio * tokens)
        assert asked.recomputed_tokens == round(0.1 * tokens)


def test_an_evaluation_recomputes_as_many_tokens_as_a_users_request(fitted, tmp_path):
    rag, example = fitted(), Example(QUESTION, as_sources([A, B, C]), ("Yes",))
    runner = TrialRunner(rag._runtime, Journal(tmp_path), Conditions(1, None, "memory", keep_kv=True))
    for ratio in (None, 0.1):
        _, row = runner.run(example, variants(rag._runtime.profile, [("qcfuse", ratio)]))
        assert row["recomputed_tokens"] == rag.ask(QUESTION, ratio=ratio, **ASK).stats.recomputed_tokens


def chosen(rag, **settings):
    return rag.ask(QUESTION, method=QueryAttention(**settings), ratio=0.2, **ASK).recomputed_positions


def test_a_ranker_finds_the_harmful_tokens_of_prompts_that_it_was_not_fitted_to():
    draw = torch.Generator().manual_seed(0)

    def lesson():
        """Only a token that is both attended to and wrong does harm. The other columns are noise."""
        evidence = torch.randn(200, 8, generator=draw)
        return TrainingExample(evidence, (2 * (evidence[:, 2] + evidence[:, 5])).exp())

    ranker = fit_ranker([lesson() for _ in range(20)], [1])
    unseen = [lesson() for _ in range(10)]
    caught = [
        harm[ranker(evidence).topk(20).indices].sum() / harm.topk(20).values.sum()
        for evidence, harm in unseen
    ]
    assert min(caught) > 0.85, "a random choice catches about a tenth"


def test_the_ranker_selects_by_default_and_a_setting_that_turns_it_off_is_named(fitted, caplog):
    class ByHarm(QueryAttention):
        def score(self, context):
            return context.expected_harm()

    rag = fitted()
    assert chosen(rag) == rag.ask(QUESTION, method=ByHarm(), ratio=0.2, **ASK).recomputed_positions
    assert "fitted ranker" not in caplog.text
    assert chosen(rag) != chosen(rag, name="few-sinks", sink_share=0.01)
    assert "'few-sinks' sets critical_layers, sink_share or quote_boost" in caplog.text


def test_a_correction_from_before_the_ranker_opens_and_selects_as_a_changed_setting_does(fitted, store):
    with fitted() as rag:
        changed = [{"critical_layers": (2,)}, {"sink_share": 0.02499}, {"quote_boost": 20.01}]
        ranked, uncorrected = chosen(rag), chosen(rag, corrected=False)
        by_rules = [chosen(rag, **setting) for setting in changed]
    (path,) = store.glob("correction-*")
    with safe_open(path, "pt") as file:
        identity = file.metadata()["for"]
        tensors = {name: file.get_tensor(name).clone() for name in ("keys", "values", "drift")}
    checksum = digest(identity, *(tensor.numpy().tobytes() for tensor in tensors.values()))
    save_file(tensors, path, {"for": identity, "checksum": checksum})
    earlier = chosen(fitted())
    assert by_rules == [earlier] * 3
    assert earlier not in (ranked, uncorrected)


@pytest.mark.parametrize("tokens", [0, 7])
def test_the_rankers_attention_is_each_heads_own_however_the_rows_are_split(monkeypatch, tokens):
    monkeypatch.setattr(probe, "_SCORES_AT_ONCE", 60)
    queries, keys = torch.randn(5, 4, 8), torch.randn(tokens, 2, 8)
    plain = (torch.einsum("rhd,thd->rht", queries, keys.repeat_interleave(2, 1)) * 0.3).softmax(-1)
    expected = torch.stack([plain.square().mean(0).sqrt(), plain[-1]])
    torch.testing.assert_close(probe.attention_peaks(queries, keys, 0.3), expected)


def test_the_memory_tier_and_found_passages_are_corrected_too(fitted):
    rag = fitted(cpu_budget="10MB")
    _, from_disk, from_memory = (rag.ask(QUESTION, **ASK) for _ in range(3))
    assert from_memory.stats.tier_hits == {"cpu": 3}
    assert_same_distribution(from_disk, from_memory)
    rag.precompute([A, B, C])
    pasted = {"context": "find", "ratio": 0, "max_tokens": 1, "top_logprobs": 5}
    on, off = (
        rag.ask(f"1 {C} 2 {A} {QUESTION}", method=m, **pasted) for m in ("qcfuse", "qcfuse:corrected=0")
    )
    assert (on.stats.reused_tokens > 0, on.top_logprobs != off.top_logprobs) == (True, True)


@pytest.mark.slow
def test_the_triton_path_agrees(fitted):
    rag, options = fitted(), ASK | {"passages": [A]}
    expected = rag.ask(QUESTION, **options)
    with force_backend(triton=True):
        assert_same_distribution(rag.ask(QUESTION, **options), expected)


@pytest.mark.parametrize(("ranks", "heads"), [(2, [[0], [1]]), (4, [[0], [0], [1], [1]])])
def test_each_rank_takes_its_own_heads(rag, ranks, heads):
    model, shifts = rag._runtime.engine.model, torch.arange(2.0).view(1, 1, 2, 1)
    model.kv_spec, model.ranks = replace(model.kv_spec, kv_heads=1), ranks
    for model.rank, own in enumerate(heads):
        assert Correction(KV(shifts, shifts), shifts).for_model(model).shifts.keys.flatten().tolist() == own


def flip(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.unlink(), "there is no"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cannot be read"),
        (flip, "fails its checksum"),
        (None, "fitted for other weights"),
    ],
)
def test_without_it_the_ratio_is_the_safe_one_and_a_warning_says_why(
    fitted, store, tmp_path, caplog, harm, cause
):
    if harm:
        harm(*store.glob("correction-*"))
    rag = fitted(None if harm else save_model(tmp_path / "tuned", seed=1))
    usual, asked = rag.ask(QUESTION, **ASK), rag.ask(QUESTION, ratio=0.2, **ASK).stats
    assert_same_distribution(usual, rag.ask(QUESTION, method="qcfuse:corrected=false", ratio=0.3, **ASK), 0)
    assert asked.recomputed_tokens == round(0.2 * asked.context_tokens)
    assert caplog.text.count(cause) == 1


def test_the_shipped_corrections_are_small_sound_and_fit_todays_features():
    shipped = {known.correction.name: known for known in model_profile._SHIPPED.values() if known.correction}
    names = sorted(shipped)
    paths = sorted(correction.SHIPPED_FOLDER.iterdir())
    assert [path.name for path in paths] == list(map(correction.correction_file_name, names))
    assert max(path.stat().st_size for path in paths) < 2.5e6
    features = token_features(torch.arange(9), torch.tensor([5]), torch.tensor([0])).shape[1]
    for name, path in zip(names, paths, strict=True):
        with safe_open(path, "pt") as file:
            identity = file.metadata()["for"]
        fitted = correction.read_correction(name, path.parent, identity)
        layers = ranker_layers(*shipped[name].critical_layers, len(fitted.shifts.keys))
        assert (len(fitted.drift), fitted.ranker.layers.tolist()) == (features, layers)
        assert all(part.isfinite().all() and part.any() for part in (*fitted.shifts, *fitted.ranker))


@pytest.mark.slow
def test_the_shipped_correction_and_ranker_each_bring_a_real_model_nearer_to_full_prefill(open_rag):
    runtime, kls = open_rag(SMALL_MODEL)._runtime, []
    for example in sample_examples()[:4]:
        scored = runtime.prompts.text_tokens(example.answers[0])
        full, *fused = (
            runtime.engine.score(runtime.request(Query.of(example.question, **options), Trace())[0])[1]
            for method in (
                "full",
                "qcfuse:corrected=false",
                "random:encoding=primed:corrected=true",
                "qcfuse",
            )
            for options in [
                {
                    "passages": example.passages[:3],
                    "max_tokens": 1,
                    "scored": scored,
                    "method": method,
                    "ratio": 0.1,
                }
            ]
        )
        kls.append([kl(full, own) for own in fused])
    uncorrected, unranked, default = torch.tensor(kls).log().mean(0).exp()
    assert default < 0.8 * min(uncorrected, unranked), kls


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {}), ("mixtral", {}), ("qwen3", {"dtype": "bfloat16", "kv_dtype": "int8"}), ("deepseek", {})],
)
def test_a_ranker_is_fitted_and_used_with_windows_experts_and_small_dtypes(open_rag, tiny, family, options):
    with open_rag(tiny(family), **options) as rag:
        fit_correction(rag._runtime, [[A, B, C]], ratio=0.2)
    rag = open_rag(tiny(family), **options)
    assert chosen(rag) != chosen(rag, quote_boost=20.01)


def test_a_warm_request_asks_its_device_only_for_the_scores_before_the_layers_run(fitted, monkeypatch):
    """On a GPU, each of these calls would make the host wait. test_gpu.py has the layers themselves."""
    waits = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            moves = function is torch.Tensor.to and any(isinstance(own, torch.device) for own in args)
            if function is torch.Tensor.cpu or (moves and not (kwargs or {}).get("non_blocking")):
                waits.append(args[0])
            return function(*args, **kwargs or {})

    def watched(*args, run=Pipeline.run):
        with Watch():
            return run(*args)

    rag = fitted()
    tokens = rag.ask(QUESTION, **ASK).stats.context_tokens
    monkeypatch.setattr(Pipeline, "run", watched)
    rag.ask(QUESTION, **ASK)
    (scores,) = {*waits}
    assert (len(scores), float(scores.sum())) == (tokens, pytest.approx(1))
