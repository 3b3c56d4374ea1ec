"""Compiling the grammars of QCFuse's requests with llguidance, whatever SGLang's grammar backend is.

Both engines then allow the same tokens, and the service's grammar validation holds here too.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from torch import Tensor

from qcfuse.engines.sglang.internals import GuidanceBackend, GuidanceGrammar, XGrammarGrammarBackend
from qcfuse.engines.sglang.support import GRAMMAR_PREFIX


class _Grammar(GuidanceGrammar):
    # XGrammar's masks have the same layout, and llguidance's own kernel would first have to be compiled.
    apply_vocab_mask = staticmethod(XGrammarGrammarBackend.apply_vocab_mask)

    def fill_vocab_mask(self, vocab_mask: Tensor, idx: int) -> None:
        """Ignore an error, which would stop the scheduler. It recurs at the token, and ends that request."""
        with suppress(ValueError):
            super().fill_vocab_mask(vocab_mask, idx)

    def copy(self) -> "_Grammar":
        return _Grammar(
            self.llguidance_tokenizer, self.serialized_grammar, ll_matcher=self.ll_matcher.deep_copy()
        )


def grammar_compiler(tokenizer: Any, vocabulary: int) -> Callable[[str], Any]:
    """Return a function that compiles a grammar whose first line is `GRAMMAR_PREFIX` and the end tokens."""

    @lru_cache(4)
    def backend(ends: str) -> Any:
        return GuidanceBackend(
            tokenizer, n_vocab=max(vocabulary, len(tokenizer)), eos_token_ids=json.loads(ends)
        )

    def compile(text: str) -> _Grammar:
        ends, _, grammar = text.removeprefix(GRAMMAR_PREFIX).partition("\n")
        vocab = backend(ends).llguidance_tokenizer
        limits = LLParserLimits(verbose_errors=False)  # SGLang logs an error, which would quote the answer.
        return _Grammar(vocab, grammar, ll_matcher=LLMatcher(vocab, grammar, log_level=0, limits=limits))

    return compile
