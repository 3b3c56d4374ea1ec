"""Marking the known passages in a prompt, and keeping up what is known."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from qcfuse.finding.copies import Copy, find_copies
from qcfuse.finding.instructions import instructs
from qcfuse.finding.learner import Learner
from qcfuse.finding.learning import Reading
from qcfuse.finding.outline import Outline, Outliner
from qcfuse.finding.question import question_in
from qcfuse.finding.traffic import Seen, Traffic
from qcfuse.hashing import digest
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.spelling import sentences
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.scratch import Scratch
from qcfuse.store.catalogue import Catalogue
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passages.index import ANYWHERE, NOT_LAST, Known, PassageIndex, shares
from qcfuse.store.passages.matching import Text
from qcfuse.types import Passage

log = logging.getLogger(__name__)


class _Sent(NamedTuple):
    """A prompt that waits to be learned from."""

    tenant: str
    namespace: bytes
    outline: Outline
    encode_later: Callable[[list[Chunk]], object]


def _chunk(known: Known) -> Chunk:
    return Chunk(tuple(known.text.tokens.tolist()), known.owner)


def _name(*fields: Any) -> bytes:
    return bytes.fromhex(digest(*fields))[:8]


def _holder_of(texts: Sequence[tuple[bytes, Text]]) -> Callable[[bytes, Text], bool]:
    """Tells whether a prompt of some scope holds any of these texts, each of which comes with its own."""
    scopes = {scope for scope, _ in texts}
    marks = {(scope, mark): text for scope, text in texts for mark in text.marks}

    def holds(scope: bytes, prompt: Text) -> bool:
        near = {marks.get((scope, mark)) for mark in prompt.marks} if scope in scopes else ()
        return any(text and shares(text, prompt) for text in near)

    return holds


def _fusable(copies: Sequence[Copy], outline: Outline) -> Iterator[Copy]:
    """Without what was learned but may be an instruction, by its place or by its wording."""
    text = outline.spelled.text
    for _, group in groupby(copies, lambda copy: outline.turn_at(copy.extent.start)):
        own = list(group)
        firm = [at for at, copy in enumerate(own) if copy.known.place == ANYWHERE]
        for at, copy in enumerate(own):
            if (place := copy.known.place) == ANYWHERE or (
                firm and (at < firm[-1] if place == NOT_LAST else at > firm[0])
            ):
                parts = sentences(text, outline.spelled.chars(copy.extent)) if copy.known.learned else ()
                if not instructs([text[part.start : part.stop] for part in parts], surely=True):
                    yield copy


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
        self._learner = Learner[_Sent]()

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
            self.add_documents(tenant)
            self._learner.finish(tenant)
        outline, namespace = self._outliner(prompt.tokens), _name(tenant, salt)
        known = self._index.candidates(self._scope(tenant), namespace, outline.text)
        copies = find_copies(known, outline, self._prompts.speller)
        if len(fusable := list(_fusable(copies, outline))) < len(copies):
            # What was passed over may have hidden another passage with the same text.
            passed = {copy.known.owner for copy in copies} - {copy.known.owner for copy in fusable}
            copies = find_copies(
                [own for own in known if own.owner not in passed], outline, self._prompts.speller
            )
        placed = (
            Span(chunk, run.start, run.first, run.length)
            for copy in _fusable(copies, outline)
            for chunk in [_chunk(copy.known)]
            for run in copy.runs
        )
        spans = tuple(sorted(placed, key=lambda span: span.start))  # One copy may stand within another.
        self._learner.add(tenant, salt, _Sent(tenant, namespace, outline, encode_later), self._learn)
        question = question_in(outline, spans) if spans else prompt.question
        return replace(prompt, spans=spans, question=question, found=True, history=outline.history)

    def add(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> None:
        """Make passages known."""
        if chunks:
            self._index.add(self._known(chunks, tenant, salt))

    def add_documents(self, tenant: str) -> None:
        """Make known whatever the tenant has indexed since the last time."""
        self._learner.run(lambda: self._catch_up(tenant))

    def forget(self, owners: Collection[str], passages: Sequence[Passage] = (), tenant: str = "") -> int:
        """Remove these owners and all that was learned from them or from `passages`. Counts KV entries."""
        given = [(self._scope(tenant), Text(self._prompts.chunk(p, tenant).tokens)) for p in passages]

        def work() -> int:
            is_gone = _holder_of([*given, *self._index.texts(owners)])
            self._learner.drop(lambda sent: is_gone(self._scope(sent.tenant), sent.outline.text))
            self._traffic.forget(is_gone)
            return self._index.remove(owners, self._forget_kv, given)

        return self._learner.run(work)

    def close(self) -> None:
        self._learner.close()

    @cached_property
    def _outliner(self) -> Outliner:
        return Outliner(self._prompts)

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

    def _learn(self, sent: _Sent) -> None:
        tenant, namespace, outline, encode_later = sent
        try:
            self._catch_up(tenant)
            scope, tokens = self._scope(tenant), outline.text.tokens
            reading = Reading(outline, self._prompts.speller)
            seen = Seen(scope, namespace, Text(tokens), outline.turns, outline.history, reading.stating)
            if not (runs := self._traffic.see(seen)):
                return
            # Found anew, since requests that came close together may each have brought the same new text.
            known = self._index.candidates(scope, namespace, outline.text)
            copies, learned = find_copies(known, outline, self._prompts.speller), []
            for own, place in reading.lessons(seen, runs, copies):
                text = Text(tokens[own.start : own.stop])
                learned.append(
                    Known(digest(namespace, text.tokens.tolist()), scope, namespace, text, True, place)
                )
            if learned:
                if evicted := self._index.add(learned):
                    self._forget_kv(evicted)
                encode_later(list(map(_chunk, learned)))
        except Exception as error:  # Nobody waits for this, and the text merely stays unknown.
            log.warning("Nothing was learned from a prompt: %r", error)
