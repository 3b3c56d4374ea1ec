"""FusionRAG with its offline step: each passage is encoded behind the passages that are most like it.

A passage's KV then holds something of their text, whoever may see them. So only an evaluation offers this.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from qcfuse.hashing import digest
from qcfuse.methods.query_attention import QueryAttention
from qcfuse.methods.registry import resolve_method, settings_of
from qcfuse.models.embedder import DEFAULT_EMBEDDER, Embedder
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.passages import render
from qcfuse.types import Passage

NAME = "fusionrag-neighbours"
_NEIGHBOURS, _MOST_TOKENS = 3, 1024


@dataclass(frozen=True, kw_only=True)
class FusionRag(QueryAttention):
    primers: Path
    """A JSON file with the neighbours' tokens, by a hash of each passage's own."""

    @cached_property
    def _by_passage(self) -> dict[str, list[int]]:
        return json.loads(self.primers.read_bytes())

    def primer_for(self, tokens: Sequence[int]) -> Sequence[int]:
        return self._by_passage.get(digest(tokens), ())


def with_neighbours(passages: Sequence[Passage], prompts: PromptBuilder, file: Path) -> FusionRag:
    """The method for a pool of passages, whose neighbours it keeps in `file`. The nearest stands last."""
    by_text = {render(own): prompts.chunk(own, "").tokens for own in passages}
    texts, tokens = list(by_text), list(by_text.values())
    vectors, primers = Embedder(DEFAULT_EMBEDDER, "cpu").documents(texts), {}
    for number, own in enumerate(tokens):
        nearest = [at for at in np.argsort(vectors @ vectors[number]).tolist() if at != number][-_NEIGHBOURS:]
        primers[digest(own)] = list(chain.from_iterable(tokens[at] for at in nearest))[-_MOST_TOKENS:]
    file.write_text(json.dumps(primers))
    settings: dict[str, Any] = {**settings_of(resolve_method("fusionrag")), "name": NAME}
    return FusionRag(**settings, primers=file)
