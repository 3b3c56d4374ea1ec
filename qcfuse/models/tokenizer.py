"""Loading a model's tokenizer, and finding the tokens that end its answers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import ByteLevel
from transformers import AutoTokenizer, TokenizersBackend

from qcfuse.models.spec import ModelSpec

_ANSWER = "31415926535"


def load_tokenizer(folder: Path) -> Any:
    # Mistral's own format has no chat template, and no description of the tokenizer to take apart.
    loaded = AutoTokenizer.from_pretrained(folder, mistral_format=False, trust_remote_code=False)
    saved = folder / "tokenizer.json"
    if saved.exists() and not isinstance(loaded.backend_tokenizer.decoder, ByteLevel):
        # Some models, such as DeepSeek-R1-Distill-Llama, name a class that cannot read their vocabulary of
        # bytes. Transformers knows them by their names on the hub, which a folder does not have.
        decoder = json.loads(saved.read_bytes())["decoder"]
        if decoder and decoder["type"] == "ByteLevel":
            return TokenizersBackend.from_pretrained(folder)
    return loaded


def end_tokens(spec: ModelSpec, tokenizer: Any) -> frozenset[int]:
    """Those of the generation config, and the one with which the chat template closes an answer."""
    named = tokenizer.eos_token_id if spec.generation.eos_token_id is None else spec.generation.eos_token_id
    ends = {named} if isinstance(named, int) else set(named or ())
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    with suppress(TemplateError):  # A template that takes no answer shows no end of one.
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition(_ANSWER)[2].lstrip()
        added = tokenizer.added_tokens_decoder.items()
        ends |= {number for number, token in added if token.special and after.startswith(token.content)}
    return frozenset(ends)
