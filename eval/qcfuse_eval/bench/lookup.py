"""Fusion on a tiny model trained to use its context, for architectures that have no small real model.

The task takes minutes to learn. Passages are random words with facts among them. A question either names a
key, whose value follows it in one passage, or asks for the latest value set, which depends on their order.
"""

import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from time import process_time
from typing import Annotated, Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.monitoring.audits import compare
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.utils.terminal import notice
from qcfuse_eval.bench.harness import Report, Target, model_report
from qcfuse_eval.tables import table

_UNKNOWN, _ASK, _SET, LATEST = "<unk>", "Question:", "set", "latest"
_FILLERS, _KEYS, _VALUES = ([f"{letter}{number}" for number in range(48)] for letter in "wkv")
_VOCABULARY = {
    word: n for n, word in enumerate([_UNKNOWN, "</s>", _ASK, _SET, LATEST, *_FILLERS, *_KEYS, *_VALUES])
}
_STAGES = ((2, 6), (4, 12), (6, 40))
"""The curriculum, as (passages, words in each). Training moves on once it has learned a stage."""
PASSAGES, PASSAGE_WORDS = _STAGES[-1]
_BATCH_TOKENS, _LEARNING_RATE = 1536, 2e-3

_COMMON = {
    "vocab_size": len(_VOCABULARY),
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
}
_COMMON |= {"num_key_value_heads": 4, "max_position_embeddings": 8192, "eos_token_id": 1, "bos_token_id": 1}
# Their MLPs are in the proportion of Qwen3.5's. A narrower hybrid spends its time on calls, not arithmetic.
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "latent": (
        "deepseek_v3",
        {"num_hidden_layers": 3, "first_k_dense_replace": 3, "q_lora_rank": None, "kv_lora_rank": 64}
        | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32, "initializer_range": 0.06},
    ),
    "delta-rule": (
        "qwen3_5_text",
        {**_HYBRID, "hidden_size": 512, "intermediate_size": 1792}
        | {"head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "initializer_range": 0.03},
    ),
    "mamba": (
        "granitemoehybrid",
        {**_HYBRID, "hidden_size": 384, "intermediate_size": 1344, "shared_intermediate_size": 1344}
        | {"num_local_experts": 0, "attention_multiplier": 0.18, "mamba_expand": 1}
        | {"mamba_n_heads": 12, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
        | {"initializer_range": 0.035},
    ),
}
_MODES: dict[str, dict[str, Any]] = {"full": {"method": "full"}, "default": {}, "ratio 0": {"ratio": 0}}
_TIMED_PASSAGE_WORDS = 200


def generate_task(draw: random.Random, count: int, words: int) -> tuple[list[str], dict[str, str]]:
    """Generate `count` passages, and the answer to each question about them."""
    keys, answers, passages = iter(draw.sample(_KEYS, len(_KEYS))), dict[str, str](), []
    setting = draw.sample(range(count), min(2, count))
    for number in range(count):
        facts = [(next(keys), draw.choice(_VALUES)) for _ in range(2)]
        facts += [(_SET, draw.choice(_VALUES))] * (number in setting)
        answers |= {LATEST if key == _SET else key: value for key, value in facts}
        parts = [
            *map(" ".join, facts),
            *draw.choices([*_FILLERS, _UNKNOWN], k=max(0, words - 2 * len(facts))),
        ]
        passages.append(" ".join(draw.sample(parts, len(parts))))
    return passages, answers


def _batch(draw: random.Random, count: int, words: int) -> tuple[torch.Tensor, int]:
    """Make a batch of prompts that end in every question and its answer. Also returns the question count."""
    rows, opening = [], [_UNKNOWN] * draw.randint(1, words)
    for _ in range(_BATCH_TOKENS // (count * (words + 6))):
        passages, answers = generate_task(draw, count, words)
        asked = (f"{_ASK} {key} {answers[key]}" for key in draw.sample(list(answers), len(answers)))
        rows.append([_VOCABULARY[word] for word in " ".join([*opening, *passages, *asked]).split()])
    return torch.tensor(rows), len(answers)


def train(kind: str, folder: Path, minutes: float) -> None:
    """Train a model of that kind until it has learned the task or the time is up, and save it."""
    torch.manual_seed(0)
    model_type, settings = KINDS[kind]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | settings))
    for name, rates in model.named_parameters():
        if name.endswith("A_log"):  # Some heads start with a long memory, as a large model's have.
            rates.data = torch.linspace(-6, 1, len(rates))
    optimiser = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, betas=(0.9, 0.98))
    blocks = {"chunk_size": 16} if kind == "delta-rule" else {}  # A prompt is padded to a whole chunk.
    draw, deadline = random.Random(0), process_time() + 60 * minutes
    for number, stage in enumerate(_STAGES):
        right, goal = torch.zeros(2), 0.93 if stage == _STAGES[-1] else 0.8
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE / (1 + number)
        while right.min() < goal and process_time() < deadline:
            tokens, questions = _batch(draw, *stage)
            keys, values = tokens[:, 1 - 3 * questions :: 3], tokens[:, 2 - 3 * questions :: 3]
            output = model(tokens, use_cache=False, output_hidden_states=True, **blocks)
            logits = output.logits[:, 1 - 3 * questions :: 3]
            loss = cross_entropy(logits.flatten(0, 1), values.flatten())
            if kind == "latent":  # With no convolution, it would take long to start looking one token back.
                guessed = model.lm_head(model.model.norm(output.hidden_states[1][:, 1:]))
                loss = loss + cross_entropy(guessed.flatten(0, 1), tokens[:, :-1].flatten()) * (number == 0)
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            hits, is_latest = (logits.argmax(-1) == values).float(), keys == _VOCABULARY[LATEST]
            right.lerp_(torch.stack([hits[~is_latest].mean(), hits[is_latest].mean()]), 0.15)
        notice(f"Stage {number + 1} of {len(_STAGES)}: {right[0]:.0%} of keys, {right[1]:.0%} of the latest.")
    words = Tokenizer(models.WordLevel(_VOCABULARY, _UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=template).save_pretrained(
        folder
    )
    model.save_pretrained(folder)


def scores(runtime: Runtime, questions: int) -> dict[str, dict[str, float]]:
    """For each mode, the share of right answers to each kind of question, and the KL from full prefill."""
    draw, found = random.Random(1), defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    for number in range(questions):
        passages, answers = generate_task(draw, PASSAGES, PASSAGE_WORDS)
        key = LATEST if number % 2 else draw.choice([other for other in answers if other != LATEST])
        wanted, logprobs = runtime.prompts.text_tokens(answers[key]), {}
        for mode, fields in _MODES.items():
            stream = runtime.generate(Query.of(key, passages=passages, max_tokens=1, scored=wanted, **fields))
            right, logprobs[mode] = stream.finish().token_ids == [*wanted], stream.scored
            assert stream.scored is not None and logprobs["full"] is not None
            for name in ("right", "latest" if number % 2 else "keys"):
                found[mode][name].append(right)
            found[mode]["kl"].append(compare(logprobs["full"], stream.scored).divergence)
            found[mode]["reused"].append((stats := stream.stats()).reused_tokens / stats.context_tokens)
    return {mode: {name: fmean(values) for name, values in series.items()} for mode, series in found.items()}


def times(runtime: Runtime, tokens: int, repeats: int) -> dict[str, float]:
    """The median TTFT in each mode. The modes take turns, and the first round is a warm-up."""
    passages, answers = generate_task(random.Random(2), tokens // _TIMED_PASSAGE_WORDS, _TIMED_PASSAGE_WORDS)
    found = defaultdict(list)
    for _ in range(repeats + 1):
        for mode, fields in _MODES.items():
            answer = runtime.generate(
                Query.of(min(answers), passages=passages, max_tokens=1, **fields)
            ).finish()
            found[mode].append(answer.stats.ttft_ms)
    return {mode: median(samples[1:]) for mode, samples in found.items()}


def measure(
    kind: Annotated[str, Argument(metavar="KIND", help="latent, delta-rule or mamba.")],
    scratch: Path,
    keep: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep the model here, or use the one that is.")
    ] = None,
    minutes: Annotated[float, Option(min=0, help="The most processor time to train for.")] = 45,
    limit: options.Limit = 200,
    tokens: Annotated[int, Option(min=200, max=4800, help="Of the prompt that is timed.")] = 4000,
    repeats: Annotated[int, Option(min=1)] = 9,
) -> Report:
    folder = keep or scratch / "model"
    if not (folder / "config.json").exists():
        train(options.one_of(KINDS, kind, "kind"), folder, minutes)
    with Target(str(folder), "cpu", "float32").runtime() as runtime:
        found, ttft_ms = scores(runtime, limit), times(runtime, tokens, repeats)
    modes = {
        mode: {**row, "ttft_ms": ttft_ms[mode], "speedup": ttft_ms["full"] / ttft_ms[mode]}
        for mode, row in found.items()
    }
    columns = {"": "{}"} | dict.fromkeys(("right", "keys", "latest", "reused"), "{:.1%}")
    columns |= {"KL": "{:.4f}", "TTFT ms": "{:.0f}", "speed-up": "{:.2f}x"}
    names = ("right", "keys", "latest", "reused", "kl", "ttft_ms", "speedup")
    rows = table(columns, [(mode, *map(row.get, names)) for mode, row in modes.items()])
    return model_report(
        runtime, f"{kind}, {limit} questions, timed at {tokens:,} tokens", {"kind": kind, "ways": modes}, rows
    )
