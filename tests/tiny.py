"""Tiny random models of each family, with tokenizers and chat templates in their family's style."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from qcfuse_demo import CORPUS

SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
CHATML = TURNS + "<|im_start|>assistant\n"
DATED = "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.\n" + CHATML
THINKING = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
SYSTEM_LAST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 1024}

WINDOW = 40
GRANITE = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 0.4,
}
SMOLLM3 = {
    "no_rope_layer_interval": 2,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "pad_token_id": None,
}
GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
}

FAMILIES = {
    "llama": ("llama", CHATML, {}),
    "llama3": ("llama", DATED, {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", SYSTEM_LAST, {"sliding_window": None}),
    "qwen2": ("qwen2", CHATML, {}),
    "qwen2-yarn": ("qwen2", CHATML, {"rope_parameters": YARN}),
    "qwen3": ("qwen3", THINKING, {"head_dim": 32}),
    "qwen3-moe": (
        "qwen3_moe",
        THINKING,
        {
            "head_dim": 32,
            "moe_intermediate_size": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
        },
    ),
    "mixtral": ("mixtral", CHATML, {"num_local_experts": 4, "sliding_window": WINDOW}),
    "granite": ("granite", CHATML, GRANITE),
    "smollm3": ("smollm3", THINKING, SMOLLM3),
    "gemma3": ("gemma3_text", CHATML, GEMMA3),
}


@cache
def _trained(sentencepiece):
    tokenizer = Tokenizer(models.BPE())
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        alphabet = [chr(code) for code in range(33, 127)]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train(sorted(map(str, CORPUS.iterdir())), trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer.to_str()


def save_model(folder, family="llama", seed=0, **changes):
    """`family` may also be any type of model that Transformers has."""
    model_type, template, settings = FAMILIES.get(family, (family, CHATML, {}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(family == "mistral")),
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    shape = {
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "initializer_range": 0.2,  # Large, so that attention is sharp and wrong KV changes the answer.
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | settings | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder
