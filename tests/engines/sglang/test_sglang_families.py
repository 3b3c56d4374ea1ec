"""Experts, sliding windows, other kinds of attention and quantised weights, on real SGLang."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import QUESTION, A, B, C, assert_same_distribution, counts
from preloaded import interpreted
from qcfuse import QueryAttention, RequestError
from servers import assert_agrees, connected, distance, sglang_worker
from tiny import WINDOW, save_model

pytestmark = pytest.mark.sglang

ASK = {"passages": [A, B, C], "max_tokens": 6, "top_logprobs": 3}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3-moe", {}),
        ("mixtral", {"sliding_window": None}),
        ("granite", {}),
        ("smollm3", {"use_sliding_window": False, "sliding_window": None}),
        ("gemma3", {"final_logit_softcapping": None}),
        *((design, {}) for design in ("glm4", "gemma2", "gpt-oss", "deepseek")),
    ],
)
def test_a_family_fuses_as_on_the_embedded_engine(open_rag, tmp_path, family, changes):
    model = save_model(tmp_path / "model", family, **changes)
    with sglang_worker(tmp_path / "worker", model=model) as worker, connected(worker, tmp_path) as rag:
        answer = rag.ask(QUESTION, **ASK)
        assert answer.stats.method_used == "qcfuse"
        assert answer.stats.context_tokens > 2 * WINDOW
        assert_agrees(answer, open_rag(model).ask(QUESTION, **ASK))
        assert_same_distribution(rag.ask(QUESTION, ratio=1, **ASK), rag.ask(QUESTION, method="full", **ASK))


def test_a_window_that_sglang_ignores_limits_the_prompt(tmp_path):
    model = save_model(tmp_path / "model", "mistral", sliding_window=160)
    with sglang_worker(tmp_path / "worker", model=model) as worker, connected(worker, tmp_path) as rag:
        answer = rag.ask(QUESTION, passages=[A, B], max_tokens=500)
        assert len(answer.prompt_token_ids) + len(answer.token_ids) == 160
        with pytest.raises(RequestError, match=r"sliding window .*160 tokens"):
            rag.ask(QUESTION, passages=[A, B] * 3)


EXACT = {"method": QueryAttention(encoding="bare"), "ratio": 1}
"""The primer would take longer under the interpreter than all the rest."""


def test_fp8_weights_fuse_and_get_kv_of_their_own(open_rag, tmp_path):
    """SGLang's FP8 kernels run under Triton's interpreter, which is slow, so all is very small."""
    model = save_model(tmp_path / "model", num_hidden_layers=2, initializer_range=0.05)
    options = {"passages": ["The tern.", "A ferry."], "max_tokens": 1, "top_logprobs": 1024}
    with open_rag(model, dtype="float16") as embedded:
        unquantised = embedded.ask(QUESTION, **EXACT, **options)
    arguments = ["--quantization", "fp8", "--skip-server-warmup"]
    with interpreted():
        rag = open_rag(model, engine="sglang", dtype="float16", sglang_args=arguments)
    fused, full = (rag.ask(QUESTION, **options, **way) for way in (EXACT, {"method": "full"}))
    assert (fused.stats.method_used, counts(fused)) == ("qcfuse", (0, 2))

    # SGLang scales the activations by the rows of each pass, so ratio 1 rounds otherwise than a full prefill.
    # Two such roundings lie up to 1.4 times as far from each other as from the exact values.
    assert distance(fused, full) < 1.5 * distance(unquantised, full)


def test_a_static_fp8_checkpoint_that_asks_for_fp8_kv_fuses(open_rag, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=2, initializer_range=0.05)
    options = {"passages": ["The tern.", "A ferry."], "max_tokens": 1, "top_logprobs": 1024}
    with open_rag(model, store=tmp_path / "embedded", dtype="float16") as embedded:
        unquantised = embedded.ask(QUESTION, **EXACT, **options)
    weights = load_file(model / "model.safetensors")
    for layer in [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]:
        scale = (weight := weights[f"{layer}.weight"]).abs().max().float() / 448
        weights[f"{layer}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
        weights |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(0.02)}
    save_file(weights, model / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_quant_algo": "FP8"}
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "quantization_config": scheme}))
    with interpreted():
        rag = open_rag(model, engine="sglang", dtype="float16", sglang_args=["--skip-server-warmup"])
    fused, full = (rag.ask(QUESTION, **options, **way) for way in (EXACT, {"method": "full"}))
    assert (fused.stats.method_used, fused.stats.fallback_reason) == ("qcfuse", None)
    assert distance(fused, full) < 1.5 * distance(unquantised, full)
