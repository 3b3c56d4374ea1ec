"""A method's adapters and its budget for each layer, against PEFT and stock Transformers."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

from helpers import QUESTION, ROOT, A, B, C, assert_same_distribution, counts, stock_model, stock_pass
from qcfuse import RequestError
from qcfuse.fusion.registry import refuse_path_settings, resolve_method
from servers import assert_agrees, connected, sglang_worker

ASK = {"passages": [A, B, C], "max_tokens": 1, "top_logprobs": 5}


@pytest.fixture(autouse=True)
def _with_the_plugin(monkeypatch):
    monkeypatch.setenv("QCFUSE_PLUGINS", str(ROOT / "tests" / "fixtures" / "plugin.py"))


def save_adapter(model, folder, seed=0, **config):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    (lora := get_peft_model(stock_model(model), LoraConfig(**options | config))).save_pretrained(folder)
    return lora.requires_grad_(False)


def trained(**settings):
    return resolve_method(":".join(["trained", *(f"{name}={value}" for name, value in settings.items())]))


def parts(rag, answer):
    """The prompt's prefix, each passage and its question, as batches of token ids."""
    prompts, tokens = rag._runtime.prompts, torch.tensor([answer.prompt_token_ids])
    lengths = [len(prompts.text_tokens(f"{source.text}\n\n")) for source in answer.sources]
    start = rag.ask(QUESTION, ratio=1, **ASK).recomputed_positions[0]
    return tokens.split([start, *lengths, tokens.shape[1] - start - sum(lengths)], 1)


@pytest.mark.parametrize("encodes", [True, False], ids=["on the chunks", "on the rows"])
def test_an_adapter_is_on_where_peft_would_be_told_to_have_it(rag, tiny, tmp_path, encodes):
    lora = save_adapter(tiny(), tmp_path, use_rslora=encodes)
    method = trained(**{"encode_adapter" if encodes else "row_adapter": tmp_path})
    answer = rag.ask(QUESTION, method=method, ratio=0, **ASK)
    prefix, *chunks, question = parts(rag, answer)

    def run(tokens, adapted, *more):
        lora.base_model.enable_adapter_layers() if adapted else lora.base_model.disable_adapter_layers()
        return stock_pass(lora, tokens, *more)

    run(prefix, False, cache := DynamicCache())
    for chunk in chunks:
        positions = cache.get_seq_length() + torch.arange(chunk.shape[1])[None]
        run(chunk, encodes, alone := DynamicCache(), positions)
        for number, layer in enumerate(alone.layers):
            cache.update(layer.keys, layer.values, number)
    best = run(question, not encodes, cache)[0, -1].log_softmax(-1).topk(5)
    assert answer.top_logprobs[0] == pytest.approx(
        dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-3
    )
    assert answer.top_logprobs != rag.ask(QUESTION, method=trained(), ratio=0, **ASK).top_logprobs


def test_ratio_1_stays_exact_and_other_requests_see_no_trained_part(rag, tiny, tmp_path):
    save_adapter(tiny(), tmp_path / "a")
    full = rag.ask(QUESTION, method="full", **ASK)
    method = trained(encode_adapter=tmp_path / "a", row_adapter=tmp_path / "a", deep_share=0.2)
    assert rag.ask(QUESTION, method=method, ratio=0.3, **ASK).top_logprobs != full.top_logprobs
    for own in ({"method": method, "ratio": 1}, {"method": "full"}):
        assert_same_distribution(rag.ask(QUESTION, **own, **ASK), full)


def test_only_changed_weights_of_the_encoding_adapter_get_new_kv(rag, tiny, tmp_path):
    def ask(encoding_seed, row_seed):
        save_adapter(tiny(), tmp_path / "e", encoding_seed), save_adapter(tiny(), tmp_path / "r", row_seed)
        return rag.ask(
            QUESTION, method=trained(encode_adapter=tmp_path / "e", row_adapter=tmp_path / "r"), **ASK
        )

    answers = [ask(0, 0), ask(0, 1), ask(1, 1)]
    assert list(map(counts, answers)) == [(0, 3), (3, 0), (0, 3)]
    assert answers[0].top_logprobs != answers[1].top_logprobs != answers[2].top_logprobs


def test_a_budget_keeps_the_best_tokens_longest_and_spares_the_rest_their_mlps(rag):
    @dataclass(frozen=True)
    class Budgeted(type(trained())):
        shares: tuple = ()

        def layer_budget(self, context):
            return self.shares

    def ask(ratio, *shares):
        return rag.ask(QUESTION, method=Budgeted(shares=shares or (1,) * 4), ratio=ratio, **ASK)

    assert_same_distribution(ask(0.5), rag.ask(QUESTION, method=trained(), ratio=0.5, **ASK), tolerance=0)
    # Layer 0's KV depends on no other token, so a token that stops after it is as good as not selected.
    selected, fewer = (ask(ratio).stats.recomputed_tokens for ratio in (0.5, 0.2))
    rows, mlp = [], rag._runtime.engine.model.module.model.layers[1].mlp.down_proj
    with mlp.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[1])):
        assert_same_distribution(ask(0.5, 1, *[fewer / selected] * 3), ask(0.2))
    assert rows[0] == rows[1]
    assert_same_distribution(ask(0.5, 0, 0, 0, 0), ask(0))
    assert ask(0.2).top_logprobs != ask(0.5, 1, 1, 1, fewer / selected).top_logprobs != ask(0.5).top_logprobs
    for wrong in (
        (1, 1, 1),
        (0.5, 1, 1, 1),
        (2, 1, 1, 1),
        (1, 1, 1, -1),
        (1, 1, 1, torch.nan),
        tuple("deep"),
    ):
        with pytest.raises(RequestError, match="'trained' gave the layer budget"):
            ask(0.5, *wrong)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        (None, {}, "not a folder with adapter_config.json"),
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"modules_to_save": ["norm"]}, "is not a LoRA weight"),
        ("qwen3", {}, "another shape"),
    ],
)
@pytest.mark.parametrize("setting", ["encode_adapter", "row_adapter"])
def test_an_adapter_that_does_not_fit_is_refused_by_the_methods_name(
    rag, tiny, tmp_path, setting, family, config, cause
):
    if family:
        save_adapter(tiny(family), tmp_path / "a", **config)
    with pytest.raises(RequestError, match=rf"'trained.*{cause}"):
        rag.ask(QUESTION, method=trained(**{setting: tmp_path / "a"}), **ASK)
    with pytest.raises(RequestError, match="is a path"):
        refuse_path_settings(f"trained:{setting}=elsewhere")


@pytest.mark.sglang
def test_sglang_agrees_even_where_the_question_has_a_chunk_to_itself(open_rag, tiny, tmp_path):
    save_adapter(tiny(), adapter := tmp_path / "a")
    settings = [{"encode_adapter": adapter}, {"row_adapter": adapter}, {"deep_share": 0.3}]
    reference, options = open_rag(), {**ASK, "max_tokens": 4, "ratio": 0.4}
    with (
        sglang_worker(tmp_path / "w", "--chunked-prefill-size", 16, model=tiny()) as worker,
        connected(worker, tmp_path) as rag,
    ):
        for own in (*settings, settings[0] | settings[1] | settings[2], {}):
            assert_agrees(
                *(side.ask(QUESTION, method=trained(**own), **options) for side in (rag, reference))
            )


@pytest.mark.slow
def test_the_example_trains_and_eval_compares_it(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("passages.jsonl").write_text("\n".join(f'{{"text": "{text}"}}' for text in (A, B, C)))
    runpy.run_path(example := ROOT / "examples" / "trained_encoder.py")["train"](
        Path("passages.jsonl"), tiny(), 3
    )
    options = [
        "--model",
        tiny(),
        "--dtype",
        "float32",
        "--limit",
        1,
        "--context-tokens",
        300,
        "--plugin",
        example,
    ]
    options += [
        "--methods",
        "trained-encoder,qcfuse:encoding=bare",
        "--ratios",
        0.1,
        "--max-tokens",
        1,
        "--json",
    ]
    _, adapted, bare = cli("eval", "multi-key", *options)[1]["multi-key"]
    assert (adapted["recomputed_tokens"], adapted["kl"] != bare["kl"]) == (bare["recomputed_tokens"], True)
