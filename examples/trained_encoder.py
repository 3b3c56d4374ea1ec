"""A method with a trained part: a LoRA adapter that encodes each chunk as if other passages preceded it.

python examples/trained_encoder.py passages.jsonl     # needs peft, and writes the folder `adapter`
qcfuse eval xquad.json --plugin examples/trained_encoder.py --methods trained-encoder,qcfuse:encoding=bare
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from qcfuse import QueryAttention


@dataclass(frozen=True, kw_only=True)
class TrainedEncoder(QueryAttention):
    name: str = "trained-encoder"
    encoding: str = "bare"
    encode_adapter: Path = Path("adapter")


def train(passages: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 100) -> None:
    """Train the adapter so that the model quotes a passage from cached KV as it does from exact KV."""
    from peft import LoraConfig, get_peft_model

    tokenizer, draw = AutoTokenizer.from_pretrained(model), random.Random(0)
    texts = [json.loads(line)["text"] for line in passages.read_bytes().splitlines()]
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lora = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([p for p in lora.parameters() if p.requires_grad], lr=5e-4)

    def ids(text: str) -> torch.Tensor:
        return torch.tensor([tokenizer.encode(text, add_special_tokens=False)])

    def run(tokens: torch.Tensor, start: int, cache: DynamicCache, logits: int = 1) -> torch.Tensor:
        """The cache is passed positionally, since its keyword differs between Transformers releases."""
        positions = start + torch.arange(tokens.shape[1])[None]
        return lora(tokens, None, positions, cache, logits_to_keep=logits).logits

    for step in range(steps):
        chosen = [text[:400] for text in draw.sample(texts, 3)]
        chat = [{"role": "user", "content": "@@Question: What does one of the passages say?"}]
        opening, question = tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        ).split("@@")
        prefix, rest = ids(opening), ids(question + draw.choice(chosen)[:200])
        chunks = [ids(text + "\n\n") for text in chosen]
        with torch.no_grad(), lora.disable_adapter():
            exact = lora(torch.cat([prefix, *chunks, rest], 1), logits_to_keep=rest.shape[1]).logits
            run(prefix, 0, cache := DynamicCache())
        for chunk in chunks:  # Encode each chunk alone, with the adapter, at its place in the prompt.
            run(chunk, cache.get_seq_length(), encoded := DynamicCache())
            for number, layer in enumerate(encoded.layers):
                cache.update(layer.keys, layer.values, number)
        with lora.disable_adapter():
            fused = run(rest, cache.get_seq_length(), cache, rest.shape[1])
        loss = (exact.softmax(-1) * (exact.log_softmax(-1) - fused.log_softmax(-1))).sum(-1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(f"step {step}: KL {loss.item():.3f}")
    lora.save_pretrained(TrainedEncoder.encode_adapter)


if __name__ == "__main__":
    typer.run(train)
