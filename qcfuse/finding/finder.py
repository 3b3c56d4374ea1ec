"""Marking the known passages in a prompt, and keeping up what is known."""

import html
import json
import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, cached_property
from itertools import groupby
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from qcfuse.finding.learning import PromptAnalysis, RecentPrompts, SeenPrompt
from qcfuse.finding.matches import PassageMatch, find_copies
from qcfuse.finding.outline import Outline, Outliner, question_in
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.matching import HashedTokens
from qcfuse.prompt.messages import owner_of
from qcfuse.prompt.similarity import forget_sentences
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passage_index import SHORT_TOKENS
from qcfuse.store.passage_tables import ANYWHERE, NOT_LAST, PassageRecord
from qcfuse.store.removal import PassageRemover
from qcfuse.types import Passage
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)
T = TypeVar("T")


# The thread on which passages are learned and forgotten, and on which tenants take turns.

R = TypeVar("R")

_MAX_WAITING = 32
"""For each tenant."""


class Learner(Generic[T]):
    """Each tenant has one prompt in the thread's queue at a time, so nobody waits for all of another's."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "qcfuse-learn")
        self._waiting: dict[str, deque[tuple[str, T, Callable[[T], object]]]] = defaultdict(deque)
        self._asleep: list[str] = []
        self._lock = threading.Lock()

    def add(self, tenant: str, salt: str, prompt: T, learn: Callable[[T], object]) -> None:
        """It waits for `wake`. If too many wait, the salt with the most of them loses its oldest."""
        with self._lock:
            if tenant not in self._waiting:
                self._asleep.append(tenant)
            (own := self._waiting[tenant]).append((salt, prompt, learn))
            if len(own) > _MAX_WAITING:
                ((busiest, _),) = Counter(salts := [salt for salt, *_ in own]).most_common(1)
                del own[salts.index(busiest)]

    def wake(self) -> None:
        with self._lock:
            while self._asleep:
                self._thread.submit(self._take_turn, self._asleep.pop(0))

    def run(self, work: Callable[[], R]) -> R:
        return self._thread.submit(work).result()

    def later(self, work: Callable[[], object]) -> None:
        self._thread.submit(work)

    def finish(self, tenant: str) -> None:
        """Returns once all that the tenant has sent has been learned."""
        while self.run(lambda: self._learn_next(tenant)):
            pass

    def drop(self, is_gone: Callable[[T], bool]) -> None:
        """For the thread itself to call."""
        with self._lock:
            waiting = [item for own in self._waiting.values() for item in own]
        gone = {id(item) for item in waiting if is_gone(item[1])}
        with self._lock:
            for tenant, own in self._waiting.items():
                self._waiting[tenant] = deque(item for item in own if id(item) not in gone)

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self.wake()
            for tenant in list(self._waiting):
                self.finish(tenant)
        self._thread.shutdown()

    def _learn_next(self, tenant: str) -> bool:
        with self._lock:
            if not (own := self._waiting.get(tenant)):
                return False
            _, prompt, learn = own.popleft()
        learn(prompt)
        return True

    def _take_turn(self, tenant: str) -> None:
        self._learn_next(tenant)
        with self._lock:
            if self._waiting[tenant]:
                self._thread.submit(self._take_turn, tenant)
            else:
                del self._waiting[tenant]


# Marking the known passages in a prompt, and keeping up what is known.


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
    epoch: str
    namespace: bytes
    outline: Outline
    time: float
    found: tuple[object, list[PassageMatch]]
    """What was found in it, with the version of the index at that time."""
    encode_later: Callable[[list[Chunk]], object]


def _chunk(known: PassageRecord) -> Chunk:
    return Chunk(tuple(known.text.tokens.tolist()), known.passage_id)


def _name(*fields: Any) -> bytes:
    return bytes.fromhex(digest(*fields))[:8]


def scope_of(tenant: str, prompts: PromptBuilder) -> bytes:
    return _name(tenant, prompts.vocabulary)


def _plain(text: str) -> str:
    return "".join(text.casefold().split())


def _fusable(copies: Sequence[PassageMatch], outline: Outline) -> Iterator[PassageMatch]:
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
        remover: PassageRemover,
        documents: Documents | None = None,
    ) -> None:
        self._prompts, self._remover, self._ttl = prompts, remover, folder.settings.learned_ttl
        self._index, self._documents = remover.index, documents
        self._traffic = RecentPrompts()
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
        epoch, now = self._remover.epoch(tenant), self._remover.now()
        version = self._index.version()
        candidates = self._index.candidates(self._scope(tenant), namespace, outline.text)
        known = [
            own for own in candidates if not own.learned or (learns and not 0 < own.used < now - self._ttl)
        ]
        copies = find_copies(known, outline, self._prompts.offset_decoder)
        found = version if len(known) == len(candidates) else (), copies
        while len(fusable := list(_fusable(copies, outline))) < len(copies):
            # What was passed over may have hidden another passage with the same text.
            passed = {copy.known.passage_id for copy in copies} - {copy.known.passage_id for copy in fusable}
            if not passed:
                break
            known = [own for own in known if own.passage_id not in passed]
            copies = find_copies(known, outline, self._prompts.offset_decoder)
        chunks = self._with_company([_chunk(copy.known) for copy in fusable], tenant, namespace)
        placed = (
            Span(chunk, run.start, run.first, run.length)
            for copy, chunk in zip(fusable, chunks, strict=True)
            for run in copy.runs
        )
        spans = tuple(sorted(placed, key=lambda span: span.start))  # One copy may stand within another.
        stale = now - self._ttl / _USES_A_LIFE
        if used := {own.passage_id for copy in copies if (own := copy.known).learned and own.used < stale}:
            self._learner.later(lambda: self._remover.touch(used, now))
        if learns and self._ttl:
            self._learner.add(
                tenant, salt, _Sent(tenant, epoch, namespace, outline, now, found, encode_later), self._learn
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
        self._remover.catch_up()  # So that no earlier removal can pass for a later one.
        earlier = self._index.add(self._known(chunks, tenant, salt), self._prompts.templates)
        return self.with_template_primer(list(map(_chunk, earlier)), tenant, salt)

    def with_template_primer(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Chunk]:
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
        removal = self._remover.begin(tenant)
        scope, chunks = self._scope(tenant), self._prompts.chunks(passages, tenant)
        passage_ids = {chunk.passage_id for chunk in chunks}
        short = [
            p.text for p, chunk in zip(passages, chunks, strict=True) if len(chunk.tokens) < SHORT_TOKENS
        ]
        forms = {_plain(form) for text in short for form in (text, json.dumps(text)[1:-1], html.escape(text))}
        for known in self._index.learned() if any(forms) else ():
            text = _plain(self._prompts.tokenizer.decode(known.text.tokens.tolist())) * (known.scope == scope)
            if any(form and form in text for form in forms):
                passage_ids.add(known.passage_id)
        count = self._remover.forget(
            removal, passage_ids, [(scope, HashedTokens(chunk.tokens)) for chunk in chunks]
        )
        self.add_documents(tenant)  # The index may not have heard yet that a document has it.
        return count

    def learned(self, tenant: str) -> list[Learned]:
        """Under every salt, the one that was used last first."""
        self._learner.finish(tenant)
        self._remover.expire()
        own = [known for known in self._index.learned() if known.scope == self._scope(tenant)]
        return [
            Learned(
                known.passage_id,
                self._prompts.tokenizer.decode(known.text.tokens.tolist()).strip(),
                len(known.text.tokens),
                datetime.fromtimestamp(known.used + self._ttl, UTC).isoformat(timespec="seconds"),
            )
            for known in sorted(own, key=lambda known: -known.used)
        ]

    def unlearn(self, ids: Collection[str] | None, tenant: str) -> None:
        """Remove these of the tenant's learned passages, and any that repeats a part of them. None is all."""
        removal, scope = self._remover.begin(tenant), self._scope(tenant)
        own = {known.passage_id for known in self._index.learned() if known.scope == scope}
        if ids is None:
            self._remover.finish(removal, own | self._index.learned_outside([scope], tenant))
        else:
            self._remover.forget(removal, own.intersection(ids))

    def sweep(self) -> None:
        """Let go of the prompts in memory that are too old, or may hold text that has been removed."""
        epoch, oldest = cache(self._remover.epoch), self._remover.now() - self._ttl

        def work() -> None:
            self._learner.drop(lambda sent: sent.epoch != epoch(sent.tenant))
            self._traffic.forget(lambda seen: seen.epoch != epoch(seen.tenant) or seen.time < oldest)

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
        template_primers = self._index.template_primers(
            [chunk.passage_id for chunk in chunks], self._scope(tenant), namespace
        )
        return [
            chunk._replace(template_primer=own) for chunk, own in zip(chunks, template_primers, strict=True)
        ]

    def _known(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[PassageRecord]:
        scope, namespace, now = self._scope(tenant), _name(tenant, salt), self._remover.now()
        return [
            PassageRecord(chunk.passage_id, scope, namespace, HashedTokens(chunk.tokens), used=now)
            for chunk in chunks
        ]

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
        tenant, epoch, namespace, outline, now, (version, copies), encode_later = sent
        try:
            self._catch_up(tenant)
            scope, tokens = self._scope(tenant), outline.text.tokens
            if version != self._index.version():  # Another request may have brought the same new text.
                known = self._index.candidates(scope, namespace, outline.text)
                copies = find_copies(known, outline, self._prompts.offset_decoder)
            reading, learned = PromptAnalysis(outline, self._prompts.offset_decoder, copies), []
            seen = SeenPrompt(
                tenant,
                epoch,
                namespace,
                now,
                HashedTokens(tokens),
                outline.turns,
                outline.history,
                reading.layout.parts,
            )
            if epoch != self._remover.epoch(tenant) or not (runs := self._traffic.see(seen, reading.unknown)):
                return
            for own, place in reading.lessons(seen, runs, list(self._traffic.recent(seen))):
                text = HashedTokens(tokens[own.start : own.stop])
                learned.append(
                    PassageRecord(
                        digest(namespace, text.tokens.tolist()), scope, namespace, text, True, place, now
                    )
                )
            if learned:
                evicted = self._index.learn(learned, self._prompts.templates, tenant, epoch)
                if epoch == self._remover.epoch(tenant):
                    encode_later(self._with_company(list(map(_chunk, learned)), tenant, namespace))
                if evicted:
                    self._remover.follow()
        except Exception as error:  # Nobody waits for this, and the text merely stays unknown.
            log.warning("Nothing was learned from a prompt: %r", error)
