"""Which models are served, and how they are loaded."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    LlamaForCausalLM,
    RepetitionPenaltyLogitsProcessor,
)
from transformers.modeling_outputs import CausalLMOutput

from helpers import QUESTION, A, B, counts, output_of, python, stock_model, stock_tokens
from qcfuse import ModelError
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.models.spec import ModelSpec, choose_dtype
from qcfuse.prompt.builder import PromptBuilder
from qcfuse_eval.machine import memory_in_use, reset_peak_memory
from tiny import save_model


@pytest.fixture
def edited(tiny, tmp_path):
    def edit(family="llama", file="config.json", **changes):
        folder = shutil.copytree(tiny(family), tmp_path / "edited")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return edit


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2.0}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"rope_parameters": {**LONGROPE, "rope_theta": 1e4}}, "longrope"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"num_hidden_layers": 5}, "lack model.layers.4"),
    ],
)
def test_a_model_that_fusion_cannot_serve_is_refused_by_name(open_rag, edited, store, changes, named):
    with pytest.raises(ModelError, match=named):
        open_rag(edited(**changes))
    assert not store.exists()


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("gpt2", "no rotary"),
        ("deepseek_v32", "indexer"),
        ("llama4_text", "chunked_attention"),
        ("kimi_linear", "neither Mamba-2"),
        ("t5", "not a causal"),
    ],
)
def test_another_design_is_refused_before_its_weights_are_needed(open_rag, tmp_path, kind, named):
    AutoConfig.for_model(kind).save_pretrained(tmp_path / "other")
    with pytest.raises(ModelError, match=f"{kind}.*{named}"):
        open_rag(tmp_path / "other")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("cohere", {}, "logits differ"),
    ],
)
def test_a_model_that_does_what_we_do_not_is_refused_with_the_reason(
    open_rag, tmp_path, kind, settings, named, dtype
):
    with pytest.raises(ModelError, match=named):
        open_rag(save_model(tmp_path / kind, kind, **settings), dtype=dtype)


def test_a_head_that_we_do_not_follow_shows_in_the_logits(open_rag, tiny, monkeypatch):
    forward = LlamaForCausalLM.forward

    def sharper(self, **arguments):
        return CausalLMOutput(logits=1.5 * forward(self, **arguments).logits)

    monkeypatch.setattr(LlamaForCausalLM, "forward", sharper)
    with pytest.raises(ModelError, match="logits differ from its own by 33%"):
        open_rag(tiny())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_refuses_no_family_and_picks_no_other_rotation(family_folder, dtype):
    spec = ModelSpec.find(str(family_folder))
    exact, narrow = (
        TransformersModel.load(spec, torch.device("cpu"), d).rope_params for d in (torch.float32, dtype)
    )
    assert torch.equal(exact.frequencies[exact.kinds], narrow.frequencies[narrow.kinds])


def test_a_family_that_is_on_no_list_is_served_if_it_passes(open_rag, tmp_path):
    folder = save_model(tmp_path / "other", "olmo2")
    answer = open_rag(folder).ask(QUESTION, passages=[A, B], ratio=1, max_tokens=8)
    assert answer.token_ids == stock_tokens(stock_model(folder), answer.prompt_token_ids, 8)


def test_the_text_model_of_a_gemma_with_vision_is_served(open_rag, tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "whole")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=AutoConfig.from_pretrained(folder), vision_config=vision)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    answer = open_rag(folder).ask(QUESTION, passages=[A, B], ratio=1, max_tokens=1, top_logprobs=3)
    logits = stock_model(folder)(torch.tensor([answer.prompt_token_ids])).logits[0, -1]
    assert list(answer.top_logprobs[0].values()) == pytest.approx(
        logits.log_softmax(-1).topk(3).values.tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("chat_template.jinja", "chat template"),
        ("model.safetensors", "safetensors"),
        ("config.json", "config"),
    ],
)
def test_a_missing_file_is_named(open_rag, edited, file, named):
    folder = edited()
    (folder / file).unlink()
    with pytest.raises(ModelError, match=named):
        open_rag(folder)


def test_a_missing_folder_is_named(open_rag, tmp_path):
    with pytest.raises(ModelError, match="not a folder"):
        open_rag(tmp_path / "nowhere")


@pytest.mark.parametrize("window", [7, 160], ids=["within the prompt", "within the answer"])
@pytest.mark.parametrize("method", ["qcfuse", "cacheblend", "full"])
def test_a_sliding_window_is_served_exactly_beyond_its_length(open_rag, edited, window, method):
    folder = edited("mistral", sliding_window=window)
    answer = open_rag(folder).ask(QUESTION, passages=[A, B], method=method, ratio=1, max_tokens=70)
    assert len(answer.prompt_token_ids) < 160 < len(answer.prompt_token_ids) + len(answer.token_ids)
    assert answer.token_ids == stock_tokens(stock_model(folder), answer.prompt_token_ids, 70)


def test_the_probe_defaults_to_a_layer_that_sees_the_whole_prompt(open_rag, tiny):
    assert open_rag(tiny("gemma3"))._runtime.profile.critical_layers == (1,)


def test_a_sliding_window_that_is_switched_off_sets_no_limit(edited):
    assert (
        ModelSpec.find(str(edited("qwen2", sliding_window=8, use_sliding_window=False))).sliding_windows
        == (None,) * 4
    )


def test_the_models_own_penalty_applies_to_the_answers_tokens_and_its_end_tokens_end_it(open_rag, edited):
    options = {"passages": [A, B], "method": "full", "max_tokens": 60}
    folder = edited(file="generation_config.json", repetition_penalty=3.0)
    tokens = open_rag(folder).ask(QUESTION, **options).token_ids
    assert tokens != open_rag().ask(QUESTION, **options).token_ids
    ends = {"repetition_penalty": 3.0, "eos_token_id": [2, tokens[50]]}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    answer = open_rag(folder).ask(QUESTION, **options)
    penalty = RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=len(answer.prompt_token_ids))
    options = {"repetition_penalty": 1.0, "logits_processor": [penalty]}
    assert answer.token_ids == stock_tokens(stock_model(folder), answer.prompt_token_ids, 60, **options)
    assert answer.finish_reason == "stop"


def test_an_answer_ends_with_its_turn_whatever_the_generation_config_says(open_rag, edited):
    options = {"passages": [A], "method": "full", "max_tokens": 20}
    folder = edited(file="generation_config.json", eos_token_id=0)
    third = open_rag(folder).ask(QUESTION, **options).token_ids[2]
    model = stock_model(folder)
    model.lm_head.weight[2] = 1.01 * model.lm_head.weight[third]  # It now says <|im_end|> there.
    model.save_pretrained(folder)
    answer = open_rag(folder).ask(QUESTION, **options)
    assert (answer.finish_reason, answer.token_ids[2:]) == ("stop", [2])


@pytest.fixture
def adapted(open_rag, edited):
    """Gives a model's folder, whose KV is in the store, a LoRA adapter."""
    folder = edited()
    open_rag(folder).ask(QUESTION, passages=[A, B], max_tokens=1)

    def adapt(seed):
        torch.manual_seed(seed)
        settings = LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        get_peft_model(stock_model(folder), settings).save_pretrained(folder)
        return folder

    return adapt


def test_an_adapter_is_applied_and_gets_kv_of_its_own(open_rag, adapted):
    for seed in (0, 1):
        answer = open_rag(folder := adapted(seed)).ask(QUESTION, passages=[A, B], ratio=1, max_tokens=8)
        assert counts(answer) == (0, 2)
        assert answer.token_ids == stock_tokens(stock_model(folder), answer.prompt_token_ids, 8)
    assert answer.token_ids != open_rag().ask(QUESTION, passages=[A, B], ratio=1, max_tokens=8).token_ids


def test_an_adapter_is_not_ignored_where_peft_is_missing(open_rag, adapted, monkeypatch):
    monkeypatch.setattr("qcfuse.engines.embedded.model.is_peft_available", lambda: False)
    with pytest.raises(ModelError, match="pip install peft"):
        open_rag(adapted(0))


def test_the_fingerprint_follows_a_config_that_names_other_weights(edited, tmp_path):
    folder = edited(transformers_weights="tuned.safetensors")
    prints = set()
    for seed in (1, 2):
        shutil.copy(
            save_model(tmp_path / "tuned", seed=seed) / "model.safetensors", folder / "tuned.safetensors"
        )
        prints.add(ModelSpec.find(str(folder)).fingerprint())
    assert len(prints) == 2


@pytest.mark.parametrize(("flags", "thinks"), [([], False), (["--think"], True)])
def test_the_command_answers_without_thinking_unless_asked(cli, tiny, docs, store, flags, thinks):
    options = ["--model", tiny("qwen3"), "--store", store, "--docs", docs, "--max-tokens", 1, "--json"]
    tokens = cli("ask", QUESTION, *options, *flags)[1]["prompt_token_ids"]
    assert ("</think>" in AutoTokenizer.from_pretrained(tiny("qwen3")).decode(tokens)) != thinks


def test_a_tokenizer_class_that_cannot_read_its_vocabulary_is_passed_over(edited, tiny):
    folder = edited(file="tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    right = AutoTokenizer.from_pretrained(tiny()).encode(A)
    assert list(PromptBuilder(ModelSpec.find(str(folder))).text_tokens(A)) == right


def test_mistrals_own_tokenizer_file_changes_nothing(edited, tiny):
    folder = edited("mistral")
    (folder / "tekken.json").write_text("{}")
    ours, right = (
        PromptBuilder(ModelSpec.find(str(own))).text_tokens(A) for own in (folder, tiny("mistral"))
    )
    assert ours == right


def test_sharded_weights_load(open_rag, tmp_path):
    folder = save_model(tmp_path / "sharded")
    expected = open_rag(folder).ask(QUESTION, passages=[A], max_tokens=4).token_ids
    model = stock_model(folder)
    model.save_pretrained(folder, max_shard_size="300KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    assert open_rag(folder).ask(QUESTION, passages=[A], max_tokens=4).token_ids == expected


def growth_from_loading(warm_up, folder):
    """Of the process's peak memory, in bytes, once a first model has had everything imported."""
    cpu = torch.device("cpu")
    for spec in map(ModelSpec.find, (warm_up, folder)):
        reset_peak_memory(cpu)
        before = memory_in_use(cpu)
        _kept = TransformersModel.load(spec, cpu, torch.float32)
        spec.fingerprint()
    return memory_in_use(cpu, peak=True) - before


@pytest.mark.slow
def test_loading_needs_little_more_than_the_weights(tiny, tmp_path):
    """Had it kept the 16-bit checkpoint in memory too, it would need a half more."""
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    model = stock_model(save_model(tmp_path, **shape, initializer_range=0.02), torch.bfloat16)
    model.save_pretrained(tmp_path)
    code = "import sys, models.test_models as t; print(t.growth_from_loading(*sys.argv[1:]))"
    assert 0.9 < int(output_of(python(code, tiny(), tmp_path))) / (4 * model.num_parameters()) < 1.25


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_dtype_avoids_emulated_bfloat16(edited, monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert (
        choose_dtype("auto", torch.device("cpu"), ModelSpec.find(str(edited(dtype="bfloat16")))) == expected
    )
