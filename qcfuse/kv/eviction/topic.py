"""What LPC knows of a conversation's text."""

from itertools import pairwise

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qcfuse.models.embedder import DEFAULT_EMBEDDER, Embedder
from qcfuse.prompt.tokens import Prompt

_MESSAGES = 5
_WORDS = 512


class Topic:
    """Embeds a prompt's last user messages with a small frozen model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._embedder = tokenizer, Embedder(DEFAULT_EMBEDDER, "cpu")

    def __call__(self, prompt: Prompt) -> Tensor:
        turns = [prompt.tokens[a:b] for (a, role), (b, _) in pairwise(prompt.roles) if role == "user"]
        texts = [self._tokenizer.decode(turn) for turn in turns[-_MESSAGES:]] or [""]
        pieces = [" ".join(text.split()[: _WORDS // len(texts)]) for text in texts]
        return torch.from_numpy(self._embedder.query(pieces)[0])
