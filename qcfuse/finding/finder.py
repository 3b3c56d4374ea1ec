"""Marking the known passages in a prompt, and keeping up what is known."""

import html
import json
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from qcfuse.finding.copies import Copy, find_copies
from qcfuse.finding.learner import Learner
from qcfuse.finding.learning import Reading
from qcfuse.finding.outline import Outline, Outliner
from qcfuse.finding.question import question_in
from qcfuse.finding.traffic import Seen, Traffic
from qcfuse.hashing import digest
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.matching import Text
from qcfuse.prompt.passages import owner_of
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.prompt.wordings import forget_sentences
from qcfuse.store.folder import StoreFolder
from qcfuse.store.forgetting import Forgetter
from qcfuse.store.passages.index import SHORT_TOKENS
from qcfuse.store.passages.rows import ANYWHERE, NOT_LAST, Known
from qcfuse.types import Passage

log = logging.getLogger(__name__)

_USES_A_LIFE = 100
"""A use is written down only if the last one lies back more than this part of the time to live."""


@dataclass(frozen=True)
class Learned:
    """A learned passage, as an operator sees it."""

    id: str
    text: str
    tokens: int
    expires: str
    """Unless it is found again before then."""


class Documents(Protocol):
    """Each tenant's indexed chunks, by numbers that only grow."""

    def added(self, tenant: str) -> int: ...

    def source(self, tenant: str, number: int) -> Passage | None: ...


class _Sent(NamedTuple):
    """A prompt that waits to be learned from."""

    tenant: str
    era: str
    namespace: bytes
    outline: Outline
    time: float
    found: tuple[object, list[Copy]]
    """What was found in it, with the version of the index at that time."""
    encode_later: Callable[[list[Chunk]], object]


def _chunk(known: Known) -> Chunk:
    return Chunk(tuple(known.text.tokens.tolist()), known.owner)


def _name(*fields: Any) -> bytes:
    return bytes.fromhex(digest(*fields))[:8]


def scope_of(tenant: str, prompts: PromptBuilder) -> bytes:
    return _name(tenant, prompts.vocabulary)


def _plain(text: str) -> str:
    return "".join(text.casefold().split())


def _fusable(copies: Sequence[Copy], outline: Outline) -> Iterator[Copy]:
    """Without what was learned but may be an instruction, since it stands where it always has."""
    for _, group in groupby(copies, lambda copy: outline.turn_at(copy.extent.start)):
        own = list(group)
        firm = [at for at, copy in enumerate(own) if copy.known.place == ANYWHERE]
        for at, copy in enumerate(own):
            if (place := copy.known.place) == ANYWHERE or (
                firm and (at < firm[-1] if place == NOT_LAST else at > firm[0])
            ):
                yield copy


class Finder:
    """Safe to share between threads. Learning has a thread of its own, for which no request need wait."""

    def __init__(
        self,
        folder: StoreFolder,
        prompts: PromptBuilder,
        forgetter: Forgetter,
        documents: Documents | None = None,
    ) -> None:
        self._prompts, self._forgetter, self._ttl = prompts, forgetter, folder.settings.learned_ttl
        self._index, self._documents = forgetter.index, documents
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
        learns: bool = True,
    ) -> Prompt:
        """The same tokens, with spans. What they teach is given to `encode_later`, after `learn` or `finish`.

        With `wait`, all that was indexed or seen before is taken into account, however long that takes.
        Unless it `learns`, it neither teaches anything nor gets what others have taught.
        """
        if wait:
            self.add_documents(tenant)
            self._learner.finish(tenant)
        outline, namespace = self._outliner(prompt.tokens), _name(tenant, salt)
        era, now = self._forgetter.era(tenant), self._forgetter.now()
        version = self._index.version()
        candidates = self._index.candidates(self._scope(tenant), namespace, outline.text)
        known = [
            own for own in candidates if not own.learned or (learns and not 0 < own.used < now - self._ttl)
        ]
        copies = find_copies(known, outline, self._prompts.speller)
        found = version if len(known) == len(candidates) else (), copies
        while len(fusable := list(_fusable(copies, outline))) < len(copies):
            # What was passed over may have hidden another passage with the same text.
            passed = {copy.known.owner for copy in copies} - {copy.known.owner for copy in fusable}
            if not passed:
                break
            known = [own for own in known if own.owner not in passed]
            copies = find_copies(known, outline, self._prompts.speller)
        chunks = self._with_company([_chunk(copy.known) for copy in fusable], tenant, namespace)
        placed = (
            Span(chunk, run.start, run.first, run.length)
            for copy, chunk in zip(fusable, chunks, strict=True)
            for run in copy.runs
        )
        spans = tuple(sorted(placed, key=lambda span: span.start))  # One copy may stand within another.
        stale = now - self._ttl / _USES_A_LIFE
        if used := {own.owner for copy in copies if (own := copy.known).learned and own.used < stale}:
            self._learner.later(lambda: self._forgetter.touch(used, now))
        if learns and self._ttl:
            self._learner.add(
                tenant, salt, _Sent(tenant, era, namespace, outline, now, found, encode_later), self._learn
            )
        elif self._documents and not wait:
            self._learner.later(lambda: self._catch_up(tenant))
        question = question_in(outline, spans) if spans else prompt.question
        return replace(prompt, spans=spans, question=question, found=True, history=outline.history)

    def opening(self, tokens: Sequence[int]) -> list[int]:
        """What a conversation's later prompts start with: all up to the end of the user's first turn."""
        ends = (own.stop for role, own in self._outliner(tokens).turns if role == "user")
        return list(tokens[: next(ends, None)])

    def learn(self) -> None:
        """Start learning from the prompts so far. It takes the GIL, so call it after the first token."""
        self._learner.wake()

    def add(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Chunk]:
        """Make passages known. Returns the earlier ones that get company through them."""
        if not chunks:
            return []
        self._forgetter.catch_up()  # So that no earlier removal can pass for a later one.
        earlier = self._index.add(self._known(chunks, tenant, salt), self._prompts.templates)
        return self.with_company(list(map(_chunk, earlier)), tenant, salt)

    def with_company(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Chunk]:
        """Each passage that is known to be of a kind gets the text that it is encoded behind."""
        return self._with_company(chunks, tenant, _name(tenant, salt))

    def add_documents(self, tenant: str) -> None:
        """Make known whatever the tenant has indexed since the last time."""
        self._learner.run(lambda: self._catch_up(tenant))

    def finish(self, tenant: str) -> None:
        """Returns once all that the tenant has sent has been learned."""
        self._learner.finish(tenant)

    def forget(self, passages: Sequence[Passage], tenant: str) -> int:
        """Remove these passages, and all learned text that holds any of them. Counts KV entries.

        One that is also in a document can still be found.
        """
        removal = self._forgetter.begin(tenant)
        scope, chunks = self._scope(tenant), self._prompts.chunks(passages, tenant)
        owners = {chunk.owner for chunk in chunks}
        short = [
            p.text for p, chunk in zip(passages, chunks, strict=True) if len(chunk.tokens) < SHORT_TOKENS
        ]
        forms = {_plain(form) for text in short for form in (text, json.dumps(text)[1:-1], html.escape(text))}
        for known in self._index.learned() if any(forms) else ():
            text = _plain(self._prompts.tokenizer.decode(known.text.tokens.tolist())) * (known.scope == scope)
            if any(form and form in text for form in forms):
                owners.add(known.owner)
        count = self._forgetter.forget(removal, owners, [(scope, Text(chunk.tokens)) for chunk in chunks])
        self.add_documents(tenant)  # The index may not have heard yet that a document has it.
        return count

    def learned(self, tenant: str) -> list[Learned]:
        """Under every salt, the one that was used last first."""
        self._learner.finish(tenant)
        self._forgetter.expire()
        own = [known for known in self._index.learned() if known.scope == self._scope(tenant)]
        return [
            Learned(
                known.owner,
                self._prompts.tokenizer.decode(known.text.tokens.tolist()).strip(),
                len(known.text.tokens),
                datetime.fromtimestamp(known.used + self._ttl, UTC).isoformat(timespec="seconds"),
            )
            for known in sorted(own, key=lambda known: -known.used)
        ]

    def unlearn(self, ids: Collection[str] | None, tenant: str) -> None:
        """Remove these of the tenant's learned passages, and any that repeats a part of them. None is all."""
        removal, scope = self._forgetter.begin(tenant), self._scope(tenant)
        own = {known.owner for known in self._index.learned() if known.scope == scope}
        if ids is None:
            self._forgetter.finish(removal, own | self._index.learned_outside([scope], tenant))
        else:
            self._forgetter.forget(removal, own.intersection(ids))

    def sweep(self) -> None:
        """Let go of the prompts in memory that are too old, or may hold text that has been removed."""
        era, oldest = cache(self._forgetter.era), self._forgetter.now() - self._ttl

        def work() -> None:
            self._learner.drop(lambda sent: sent.era != era(sent.tenant))
            self._traffic.forget(lambda seen: seen.era != era(seen.tenant) or seen.time < oldest)

        forget_sentences()
        self._learner.run(work)

    def close(self) -> None:
        self._learner.close()

    @cached_property
    def _outliner(self) -> Outliner:
        return Outliner(self._prompts)

    def _scope(self, tenant: str) -> bytes:
        return scope_of(tenant, self._prompts)

    def _with_company(self, chunks: Sequence[Chunk], tenant: str, namespace: bytes) -> list[Chunk]:
        companies = self._index.companies([chunk.owner for chunk in chunks], self._scope(tenant), namespace)
        return [chunk._replace(company=own) for chunk, own in zip(chunks, companies, strict=True)]

    def _known(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Known]:
        scope, namespace, now = self._scope(tenant), _name(tenant, salt), self._forgetter.now()
        return [Known(chunk.owner, scope, namespace, Text(chunk.tokens), used=now) for chunk in chunks]

    def _catch_up(self, tenant: str) -> None:
        if (documents := self._documents) is None:
            return
        scope, added = self._scope(tenant), documents.added(tenant)
        while added and (first := self._index.indexed(scope)) < added:
            numbers = range(first, min(first + 256, added))
            passages = {n: own for n in numbers if (own := documents.source(tenant, n))}
            chunks = self._prompts.chunks(list(passages.values()), tenant)
            self._index.add(self._known(chunks, tenant, ""), self._prompts.templates, (scope, numbers.stop))
            removed_meanwhile = [own for n, own in passages.items() if not documents.source(tenant, n)]
            self._index.remove([owner_of(passage, tenant) for passage in removed_meanwhile], documents=True)

    def _learn(self, sent: _Sent) -> None:
        tenant, era, namespace, outline, now, (version, copies), encode_later = sent
        try:
            self._catch_up(tenant)
            scope, tokens = self._scope(tenant), outline.text.tokens
            if version != self._index.version():  # Another request may have brought the same new text.
                known = self._index.candidates(scope, namespace, outline.text)
                copies = find_copies(known, outline, self._prompts.speller)
            reading, learned = Reading(outline, self._prompts.speller, copies), []
            seen = Seen(
                tenant,
                era,
                namespace,
                now,
                Text(tokens),
                outline.turns,
                outline.history,
                reading.layout.parts,
            )
            if era != self._forgetter.era(tenant) or not (runs := self._traffic.see(seen, reading.unknown)):
                return
            for own, place in reading.lessons(seen, runs, list(self._traffic.recent(seen))):
                text = Text(tokens[own.start : own.stop])
                learned.append(
                    Known(digest(namespace, text.tokens.tolist()), scope, namespace, text, True, place, now)
                )
            if learned:
                evicted = self._index.learn(learned, self._prompts.templates, tenant, era)
                if era == self._forgetter.era(tenant):
                    encode_later(self._with_company(list(map(_chunk, learned)), tenant, namespace))
                if evicted:
                    self._forgetter.follow()
        except Exception as error:  # Nobody waits for this, and the text merely stays unknown.
            log.warning("Nothing was learned from a prompt: %r", error)
