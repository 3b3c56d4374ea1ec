"""Which models are served, and how they are loaded."""

import json
import shutil

import pytest
import torch
from transformers import GPT2Config

from helpers import QUESTION, A, B, stock_model, stock_tokens
from qcfuse import ModelError, RequestError
from qcfuse.models.spec import ModelSpec, choose_dtype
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
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}},
            "partial",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "gemma2"}, "gemma2"),
        ({"num_hidden_layers": 5}, "lack model.layers.4"),
    ],
)
def test_a_model_that_fusion_cannot_serve_is_refused_by_name(open_rag, edited, store, changes, named):
    with pytest.raises(ModelError, match=named):
        open_rag(edited(**changes))
    assert not store.exists()


def test_another_family_is_refused_before_its_weights_are_needed(open_rag, tmp_path):
    GPT2Config().save_pretrained(tmp_path / "other")
    with pytest.raises(ModelError, match="gpt2"):
        open_rag(tmp_path / "other")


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


def test_a_sliding_window_is_served_exactly_up_to_its_length(open_rag, edited):
    folder = edited("mistral", sliding_window=160)
    rag = open_rag(folder)
    answer = rag.ask(QUESTION, passages=[A, B], ratio=1, max_tokens=500)
    assert (len(answer.prompt_token_ids) + len(answer.token_ids), answer.finish_reason) == (160, "length")
    assert answer.token_ids == stock_tokens(
        stock_model(folder), answer.prompt_token_ids, len(answer.token_ids)
    )
    with pytest.raises(RequestError, match=r"sliding window .*160 tokens"):
        rag.ask(QUESTION, passages=[A, B] * 3)


def test_a_sliding_window_that_is_switched_off_sets_no_limit(edited):
    assert ModelSpec.find(str(edited("qwen2", sliding_window=8, use_sliding_window=False))).window[0] == 4096


def test_the_models_own_penalty_and_end_tokens_apply_as_in_stock(open_rag, edited):
    options = {"passages": [A, B], "method": "full", "max_tokens": 60}
    folder = edited(file="generation_config.json", repetition_penalty=3.0)
    tokens = open_rag(folder).ask(QUESTION, **options).token_ids
    assert tokens != open_rag().ask(QUESTION, **options).token_ids
    ends = {"repetition_penalty": 3.0, "eos_token_id": [2, tokens[50]]}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    answer = open_rag(folder).ask(QUESTION, **options)
    assert answer.token_ids == stock_tokens(stock_model(folder), answer.prompt_token_ids, 60)
    assert answer.finish_reason == "stop"


def test_sharded_weights_load(open_rag, tmp_path):
    folder = save_model(tmp_path / "sharded")
    expected = open_rag(folder).ask(QUESTION, passages=[A], max_tokens=4).token_ids
    model = stock_model(folder)
    model.save_pretrained(folder, max_shard_size="300KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    assert open_rag(folder).ask(QUESTION, passages=[A], max_tokens=4).token_ids == expected


def test_rotary_frequencies_stay_float32_in_a_bfloat16_model(open_rag):
    exact, narrow = (open_rag(dtype=d)._runtime.engine.model.frequencies for d in ("float32", torch.bfloat16))
    assert torch.equal(exact, narrow)


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_dtype_avoids_emulated_bfloat16(edited, monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert (
        choose_dtype("auto", torch.device("cpu"), ModelSpec.find(str(edited(dtype="bfloat16")))) == expected
    )
