"""Keeping an answer to a grammar, with llguidance."""

from functools import lru_cache
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qcfuse.engines.base import TOO_COMPLEX
from qcfuse.errors import RequestError
from qcfuse.request import Sampling


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask(self, logits: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise RequestError(TOO_COMPLEX)
        return logits.masked_fill(allowed[: len(logits)].to(logits.device) == 0, -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """llguidance is loaded, and reads the vocabulary, when the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        @lru_cache(4)
        def read(ends: frozenset[int]) -> Any:
            from llguidance import LLTokenizer

            size = max(vocabulary, tokenizer.get_vocab_size())
            return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(ends))

        self._read = read

    def matcher(self, sampling: Sampling) -> Matcher | None:
        if sampling.grammar is None:
            return None
        from llguidance import LLMatcher

        return Matcher(LLMatcher(self._read(sampling.end_tokens), sampling.grammar, log_level=0))
