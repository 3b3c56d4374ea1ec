"""Marking the known passages in a prompt, and keeping up what is known."""

import logging
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcfuse.finding.question import Questions
from qcfuse.finding.traffic import Traffic
from qcfuse.hashing import digest
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.scratch import Scratch
from qcfuse.store.catalogue import Catalogue
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passages.index import Known, PassageIndex
from qcfuse.store.passages.matching import LEAST_SHARED, Text, cover
from qcfuse.types import Passage

log = logging.getLogger(__name__)

_LONGEST_LEARNED = 1024
_LAST_TOKENS = 4
"""These are always computed, so that there is something to probe with."""
_UNLEARNED_END = 24
"""Of a prompt with no question mark near its end, these last tokens are taken to be the question."""
_MOST_WAITING = 64


def _name(*fields: Any) -> bytes:
    return bytes.fromhex(digest(*fields))[:8]


class Finder:
    """Safe to share between threads. Learning has a thread of its own, for which no request need wait."""

    def __init__(
        self, folder: StoreFolder, prompts: PromptBuilder, forget_kv: Callable[[Sequence[str]], int]
    ) -> None:
        self._prompts, self._forget_kv, self._catalogue = prompts, forget_kv, Catalogue(folder.catalogue)
        self._index = PassageIndex(folder.passages)
        if not os.access(folder.path, os.W_OK):
            self._scratch = Scratch()
            self._index = PassageIndex(self._scratch.path)
            if PassageIndex(folder.passages).exists():
                shutil.copyfile(folder.passages / "data.mdb", self._scratch.path / "data.mdb")
        self._traffic = Traffic()
        self._learner = ThreadPoolExecutor(1, "qcfuse-learn")
        self._room = threading.Semaphore(_MOST_WAITING)

    def find(
        self,
        prompt: Prompt,
        tenant: str,
        salt: str,
        encode_later: Callable[[list[Chunk]], object],
        *,
        wait: bool,
    ) -> Prompt:
        """The same tokens, with spans. What the prompt teaches is learned later, and given to `encode_later`.

        With `wait`, all that was indexed or seen before is taken into account, however long that takes.
        """
        if wait:
            self._learner.submit(self._catch_up, tenant).result()
        tokens, text = prompt.tokens, Text(prompt.tokens)
        scope, namespace = self._scope(tenant), _name(tenant, salt)
        free = ~self._questions.is_markup(text.tokens)
        free[-_LAST_TOKENS:] = False
        known = self._index.candidates(scope, namespace, text)
        runs = cover(((run, index) for index, own in enumerate(known) for run in text.runs(own.text)), free)
        totals: Counter[int] = Counter()
        for run, index in runs:
            totals[index] += run.length
        spans: list[Span] = []
        for (length, start, first), index in runs:
            if totals[index] >= LEAST_SHARED:
                free[start : start + length] = False
                own = known[index]
                # A recurring start stays exact, for the prefix cache.
                if spans or not own.learned or first or own.lead != _name(tokens[:start]):
                    spans.append(
                        Span(Chunk(tuple(own.text.tokens.tolist()), own.owner), start, first, length)
                    )
        if self._room.acquire(blocking=False):
            self._learner.submit(self._learn, tenant, namespace, text, free, encode_later)
        question = self._questions.of(tokens, spans) if spans else prompt.question
        return replace(prompt, spans=tuple(spans), question=question, found=True)

    def add(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> None:
        """Make passages known."""
        if chunks:
            self._index.add(self._known(chunks, tenant, salt))

    def add_documents(self, tenant: str) -> None:
        """Make known whatever the tenant has indexed since the last time."""
        self._learner.submit(self._catch_up, tenant).result()

    def forget(self, owners: Collection[str], passages: Sequence[Passage] = (), tenant: str = "") -> int:
        """Remove these owners and all that was learned from them or from `passages`. Counts KV entries."""
        given = [(self._scope(tenant), Text(self._prompts.chunk(p, tenant).tokens)) for p in passages]

        def work() -> int:
            self._traffic.forget([*given, *self._index.texts(owners)])
            return self._index.remove(owners, self._forget_kv, given)

        return self._learner.submit(work).result()

    def close(self) -> None:
        self._learner.shutdown()

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self._prompts)

    def _scope(self, tenant: str) -> bytes:
        return _name(tenant, self._prompts.vocabulary)

    def _known(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Known]:
        scope, namespace = self._scope(tenant), _name(tenant, salt)
        return [Known(chunk.owner, scope, namespace, Text(chunk.tokens)) for chunk in chunks]

    def _catch_up(self, tenant: str) -> None:
        scope, added = self._scope(tenant), self._catalogue.totals(tenant).chunks_added
        while added and (first := self._index.indexed(scope)) < added:
            numbers = range(first, min(first + 256, added))
            passages = filter(None, (self._catalogue.source(tenant, number) for number in numbers))
            chunks = [self._prompts.chunk(passage, tenant) for passage in passages]
            self._index.add(self._known(chunks, tenant, ""), (scope, numbers.stop))

    def _learn(
        self,
        tenant: str,
        namespace: bytes,
        text: Text,
        free: NDArray[np.bool_],
        encode_later: Callable[[list[Chunk]], object],
    ) -> None:
        try:
            self._catch_up(tenant)
            scope, tokens = self._scope(tenant), text.tokens.tolist()
            question = self._questions.last_question(tokens)
            free[-_UNLEARNED_END if question is None else question :] = False
            # Requests that came close together may each have been given the same new text.
            for known in self._index.candidates(scope, namespace, text):
                for length, start, _ in text.runs(known.text):
                    free[start : start + length] &= length < LEAST_SHARED
            turns, learned = self._questions.is_markup(text.tokens).cumsum(), []
            for positions, opening in self._traffic.see(scope, namespace, text, free, turns):
                for part in np.array_split(positions, -(-len(positions) // _LONGEST_LEARNED)):
                    own = Text(text.tokens[part])
                    lead = _name(tokens[: part[0]]) if opening else bytes(8)
                    learned.append(
                        Known(digest(namespace, own.tokens.tolist()), scope, namespace, own, True, lead)
                    )
            if learned:
                if evicted := self._index.add(learned):
                    self._forget_kv(evicted)
                encode_later([Chunk(tuple(known.text.tokens.tolist()), known.owner) for known in learned])
        except Exception as error:  # Nobody waits for this, and the text merely stays unknown.
            log.warning("Nothing was learned from a prompt: %r", error)
        finally:
            self._room.release()
