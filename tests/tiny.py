"""Tiny random models of each family, with tokenizers and chat templates in their family's style."""

from functools import cache
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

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
EXPERTS = {"first_k_dense_replace": 2, "moe_intermediate_size": 32, "n_routed_experts": 4}
EXPERTS |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
LATENT |= {
    "num_key_value_heads": 4,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    **EXPERTS,
}
GEMMA4 = {
    **{"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 2, "attention_k_eq_v": True},
    **{
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 1,
    },
    **{"vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0},
}
GEMMA2 = {"head_dim": 16, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 3.0, "sliding_window": WINDOW}
HYBRID = ["linear_attention", "full_attention", "linear_attention", "full_attention", "linear_attention"]
DELTA_RULE = {"layer_types": HYBRID, "num_hidden_layers": 5, "head_dim": 32, "linear_num_key_heads": 2}
DELTA_RULE |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
MAMBA = {
    "layer_types": HYBRID,
    "num_hidden_layers": 5,
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
}
MAMBA |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32, **GRANITE}
NEMOTRON = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention"] * 2,
    "num_hidden_layers": 6,
    "head_dim": 16,
}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 32}
GEMMA2 |= {"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": None}
LATENT |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # SGLang reads these.
DESIGNS = {
    "glm4": ("glm4", CHATML, {"head_dim": 16, "pad_token_id": None}),
    "glm4-moe": ("glm4_moe", CHATML, {"head_dim": 16, **EXPERTS}),
    "gemma2": ("gemma2", CHATML, GEMMA2),
    "gpt-oss": (
        "gpt_oss",
        CHATML,
        {
            "head_dim": 16,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": WINDOW,
            "rope_parameters": YARN,
        },
    ),
    "gemma4": ("gemma4_text", CHATML, GEMMA4),
    "qwen3.5": ("qwen3_5_text", CHATML, DELTA_RULE),
    "granite-h": ("granitemoehybrid", CHATML, MAMBA),
    "nemotron-h": ("nemotron_h", CHATML, NEMOTRON),
    "deepseek": ("deepseek_v3", CHATML, LATENT),
}
"""Models whose attention is not Llama's."""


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
    model_type, template, settings = (FAMILIES | DESIGNS).get(family, (family, CHATML, {}))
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
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 0, len(parameter))  # Some heads remember a whole prompt.
        if name.endswith("sinks"):
            parameter.data += 3
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


CALLING = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}
{%- for call in m.tool_calls %}{{ '\n' if not loop.first }}<tool_call>\n{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>\n{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ {'twice': '(twice)', 'broken': '(broken)', 'untagged': '(untagged)', 'search': '<search>'}[cue]
   or ('<answer>' if messages[-1].role == 'tool' else '<search>' if tools else '') }}{% endif %}"""
SEARCH = '{"name": "search", "arguments": {"query": "captain"}}'
ANSWER = '{"captain": "Ysolde Brackwater"}'
SCRIPTS = [
    ["<search>", "<tool_call>", f"\n{SEARCH}\n", "</tool_call>"],
    ["<answer>", ANSWER],
    [
        "(twice)",
        "Let me look. ",
        f"\n<tool_call>{SEARCH}</tool",
        f"_call>\n<tool_call>{SEARCH}</tool_call>\n",
    ],
    ["(broken)", 'Well. <tool_call>{"name": ', "search}</tool_call>"],
    ["(untagged)", SEARCH[:20], SEARCH[20:]],
]
"""Each token leads to the next, and the last to the end. A request picks one with the variable `cue`."""


def save_caller(folder):
    """A tiny Llama that calls a tool when it is offered one, and then answers. Otherwise it is random."""
    save_model(folder)
    tokenizer, model = (kind.from_pretrained(folder) for kind in (AutoTokenizer, AutoModelForCausalLM))
    tokenizer.chat_template = CALLING
    tokenizer.add_tokens([token for script in SCRIPTS for token in script])
    steps = [pair for script in SCRIPTS for pair in pairwise([*script, "<|im_end|>"])]
    with torch.no_grad():
        for axis, pair in enumerate(steps):
            token, following = tokenizer.convert_tokens_to_ids(list(pair))
            model.model.embed_tokens.weight[token] = 1e4 * torch.eye(64)[axis]
            model.model.norm.weight[axis], model.lm_head.weight[:, axis] = 1, 0
            model.lm_head.weight[following, axis] = 0.8
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
