"""`Finder` marks the known passages in a prompt, and maintains the index of known passages."""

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
from qcfuse.finding.matches import PassageMatch, find_matches
from qcfuse.finding.outline import Outline, Outliner, find_question
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.matching import HashedTokens
from qcfuse.prompt.messages import passage_id_of
from qcfuse.prompt.similarity import clear_sentence_cache
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passage_index import SHORT_TOKENS
from qcfuse.store.passage_tables import ANYWHERE, NOT_LAST, PassageRecord
from qcfuse.store.removal import PassageRemover
from qcfuse.types import Passage
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

_MAX_WAITING = 32  # Prompts that may wait to be learned from, for each tenant.

_TOUCHES_PER_TTL = 100
"""A passage's time of last use is rewritten only once it is older than the TTL divided by this."""


class Learner(Generic[T]):
    """The background thread that learns from prompts. Tenants take turns, one prompt at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "qcfuse-learn")
        self._waiting: dict[str, deque[tuple[str, T, Callable[[T], object]]]] = defaultdict(deque)
        self._unscheduled: list[str] = []
        self._lock = threading.Lock()

    def add(self, tenant: str, salt: str, prompt: T, learn: Callable[[T], object]) -> None:
        """Queue a prompt until `wake`. In a full queue, the salt with the most prompts loses its oldest."""
        with self._lock:
            if tenant not in self._waiting:
                self._unscheduled.append(tenant)
            (queue := self._waiting[tenant]).append((salt, prompt, learn))
            if len(queue) > _MAX_WAITING:
                ((busiest, _),) = Counter(salts := [salt for salt, *_ in queue]).most_common(1)
                del queue[salts.index(busiest)]

    def wake(self) -> None:
        with self._lock:
            while self._unscheduled:
                self._thread.submit(self._take_turn, self._unscheduled.pop(0))

    def run(self, work: Callable[[], R]) -> R:
        return self._thread.submit(work).result()

    def later(self, work: Callable[[], object]) -> None:
        self._thread.submit(work)

    def finish(self, tenant: str) -> None:
        """Block until all of the tenant's queued prompts have been learned from."""
        while self.run(lambda: self._learn_next(tenant)):
            pass

    def drop(self, is_gone: Callable[[T], bool]) -> None:
        """Discard the queued prompts for which `is_gone` is true. Call it only on the learning thread."""
        with self._lock:
            waiting = [item for queue in self._waiting.values() for item in queue]
        gone = {id(item) for item in waiting if is_gone(item[1])}
        with self._lock:
            for tenant, queue in self._waiting.items():
                self._waiting[tenant] = deque(item for item in queue if id(item) not in gone)

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self.wake()
            for tenant in list(self._waiting):
                self.finish(tenant)
        self._thread.shutdown()

    def _learn_next(self, tenant: str) -> bool:
        with self._lock:
            if not (queue := self._waiting.get(tenant)):
                return False
            _, prompt, learn = queue.popleft()
        learn(prompt)
        return True

    def _take_turn(self, tenant: str) -> None:
        self._learn_next(tenant)
        with self._lock:
            if self._waiting[tenant]:
                self._thread.submit(self._take_turn, tenant)
            else:
                del self._waiting[tenant]


@dataclass(frozen=True)
class LearnedPassage:
    """A learned passage, as an operator sees it."""

    id: str
    text: str
    tokens: int
    expires: str  # When it expires, unless it is found again first.


class Documents(Protocol):
    """What `Finder` needs of the catalogue: each tenant's chunks, by numbers that only increase."""

    def added(self, tenant: str) -> int: ...

    def source(self, tenant: str, number: int) -> Passage | None: ...


class _PendingPrompt(NamedTuple):
    """A prompt that waits to be learned from."""

    tenant: str
    epoch: str
    namespace: bytes
    outline: Outline
    time: float
    found: tuple[object, list[PassageMatch]]
    """The version of the index when the prompt was searched, and the matches found then."""
    encode_later: Callable[[list[Chunk]], object]


def _chunk(known: PassageRecord) -> Chunk:
    return Chunk(tuple(known.text.tokens.tolist()), known.passage_id)


def _short_hash(*fields: Any) -> bytes:
    return bytes.fromhex(digest(*fields))[:8]


def scope_of(tenant: str, prompts: PromptBuilder) -> bytes:
    """The key under which the index keeps one tenant's passages for one vocabulary."""
    return _short_hash(tenant, prompts.vocabulary)


def _normalised(text: str) -> str:
    return "".join(text.casefold().split())


def _fusable(matches: Sequence[PassageMatch], outline: Outline) -> Iterator[PassageMatch]:
    """Drop the learned matches that stand where they always have, since they may be instructions.

    For example, text that has only ever opened a message is fused only once it follows a sure passage.
    """
    for _, group in groupby(matches, lambda match: outline.turn_at(match.extent.start)):
        in_turn = list(group)
        sure = [index for index, match in enumerate(in_turn) if match.known.place == ANYWHERE]
        for index, match in enumerate(in_turn):
            if (place := match.known.place) == ANYWHERE or (
                sure and (index < sure[-1] if place == NOT_LAST else index > sure[0])
            ):
                yield match


class Finder:
    """Finds, learns and forgets passages. It is thread-safe, and learns on a background thread."""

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
        self._learner = Learner[_PendingPrompt]()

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
        """Return the prompt with a span for each known passage in it, and queue it to be learned from.

        Newly learned passages go to `encode_later`, after `learn` or `finish`. With `wait`, all earlier
        documents and prompts are processed first. Without `learns`, learned passages are neither added nor
        used.
        """
        if wait:
            self.add_documents(tenant)
            self._learner.finish(tenant)
        outline, namespace = self._outliner(prompt.tokens), _short_hash(tenant, salt)
        epoch, now = self._remover.epoch(tenant), self._remover.now()
        version = self._index.version()
        candidates = self._index.candidates(self._scope(tenant), namespace, outline.text)
        known = [
            record
            for record in candidates
            if not record.learned or (learns and not 0 < record.used < now - self._ttl)
        ]
        matches = find_matches(known, outline, self._prompts.offset_decoder)
        found = version if len(known) == len(candidates) else (), matches
        while len(fusable := list(_fusable(matches, outline))) < len(matches):
            # A skipped match may have hidden another passage with the same text, so search again without it.
            skipped = {match.known.passage_id for match in matches} - {
                match.known.passage_id for match in fusable
            }
            if not skipped:
                break
            known = [record for record in known if record.passage_id not in skipped]
            matches = find_matches(known, outline, self._prompts.offset_decoder)
        chunks = self._attach_primers([_chunk(match.known) for match in fusable], tenant, namespace)
        placed = (
            Span(chunk, run.start, run.first, run.length)
            for match, chunk in zip(fusable, chunks, strict=True)
            for run in match.runs
        )
        spans = tuple(sorted(placed, key=lambda span: span.start))  # One match may lie within another.
        stale = now - self._ttl / _TOUCHES_PER_TTL
        if used := {
            record.passage_id for match in matches if (record := match.known).learned and record.used < stale
        }:
            self._learner.later(lambda: self._remover.touch(used, now))
        if learns and self._ttl:
            self._learner.add(
                tenant,
                salt,
                _PendingPrompt(tenant, epoch, namespace, outline, now, found, encode_later),
                self._learn,
            )
        elif self._documents and not wait:
            self._learner.later(lambda: self._index_new_documents(tenant))
        question = find_question(outline, spans) if spans else prompt.question
        return replace(prompt, spans=spans, question=question, find_mode=True, history=outline.history)

    def opening(self, tokens: Sequence[int]) -> list[int]:
        """The tokens up to the end of the first user message, which a chat's later prompts start with."""
        ends = (positions.stop for role, positions in self._outliner(tokens).turns if role == "user")
        return list(tokens[: next(ends, None)])

    def learn(self) -> None:
        """Start learning from the queued prompts. That takes the GIL, so call it after the first token."""
        self._learner.wake()

    def add(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Chunk]:
        """Add passages to the index. Returns the earlier passages that gain a template primer as a result."""
        if not chunks:
            return []
        self._remover.catch_up()  # So that an earlier removal is not mistaken for a later one.
        earlier = self._index.add(self._records(chunks, tenant, salt), self._prompts.templates)
        return self.with_template_primer(list(map(_chunk, earlier)), tenant, salt)

    def with_template_primer(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[Chunk]:
        """Attach its template primer to each chunk that the index has grouped with others."""
        return self._attach_primers(chunks, tenant, _short_hash(tenant, salt))

    def add_documents(self, tenant: str) -> None:
        """Index the chunks that the tenant has added to the catalogue since the last call."""
        self._learner.run(lambda: self._index_new_documents(tenant))

    def finish(self, tenant: str) -> None:
        """Block until all of the tenant's queued prompts have been learned from."""
        self._learner.finish(tenant)

    def forget(self, passages: Sequence[Passage], tenant: str) -> int:
        """Remove these passages and all learned text that contains one. Returns the number of KV entries.

        A passage that is also part of a document can still be found afterwards.
        """
        removal = self._remover.begin(tenant)
        scope, chunks = self._scope(tenant), self._prompts.chunks(passages, tenant)
        passage_ids = {chunk.passage_id for chunk in chunks}
        short = [
            p.text for p, chunk in zip(passages, chunks, strict=True) if len(chunk.tokens) < SHORT_TOKENS
        ]
        forms = {
            _normalised(form) for text in short for form in (text, json.dumps(text)[1:-1], html.escape(text))
        }
        for known in self._index.learned() if any(forms) else ():
            text = _normalised(self._prompts.tokenizer.decode(known.text.tokens.tolist())) * (
                known.scope == scope
            )
            if any(form and form in text for form in forms):
                passage_ids.add(known.passage_id)
        count = self._remover.forget(
            removal, passage_ids, [(scope, HashedTokens(chunk.tokens)) for chunk in chunks]
        )
        self.add_documents(tenant)  # The index may not know yet that a document has the passage.
        return count

    def learned(self, tenant: str) -> list[LearnedPassage]:
        """List the tenant's learned passages under every salt, most recently used first."""
        self._learner.finish(tenant)
        self._remover.expire()
        records = [known for known in self._index.learned() if known.scope == self._scope(tenant)]
        return [
            LearnedPassage(
                known.passage_id,
                self._prompts.tokenizer.decode(known.text.tokens.tolist()).strip(),
                len(known.text.tokens),
                datetime.fromtimestamp(known.used + self._ttl, UTC).isoformat(timespec="seconds"),
            )
            for known in sorted(records, key=lambda known: -known.used)
        ]

    def unlearn(self, ids: Collection[str] | None, tenant: str) -> None:
        """Remove these learned passages (all, if `ids` is None), and any that repeats a part of them."""
        removal, scope = self._remover.begin(tenant), self._scope(tenant)
        learned_ids = {known.passage_id for known in self._index.learned() if known.scope == scope}
        if ids is None:
            self._remover.finish(removal, learned_ids | self._index.learned_in_other_scopes([scope], tenant))
        else:
            self._remover.forget(removal, learned_ids.intersection(ids))

    def sweep(self) -> None:
        """Drop the prompts in memory that have expired, or that may contain removed text."""
        epoch, oldest = cache(self._remover.epoch), self._remover.now() - self._ttl

        def work() -> None:
            self._learner.drop(lambda pending: pending.epoch != epoch(pending.tenant))
            self._traffic.forget(lambda seen: seen.epoch != epoch(seen.tenant) or seen.time < oldest)

        clear_sentence_cache()
        self._learner.run(work)

    def close(self) -> None:
        self._learner.close()

    @cached_property
    def _outliner(self) -> Outliner:
        return Outliner(self._prompts)

    def _scope(self, tenant: str) -> bytes:
        return scope_of(tenant, self._prompts)

    def _attach_primers(self, chunks: Sequence[Chunk], tenant: str, namespace: bytes) -> list[Chunk]:
        primers = self._index.template_primers(
            [chunk.passage_id for chunk in chunks], self._scope(tenant), namespace
        )
        return [chunk._replace(template_primer=primer) for chunk, primer in zip(chunks, primers, strict=True)]

    def _records(self, chunks: Sequence[Chunk], tenant: str, salt: str) -> list[PassageRecord]:
        scope, namespace, now = self._scope(tenant), _short_hash(tenant, salt), self._remover.now()
        return [
            PassageRecord(chunk.passage_id, scope, namespace, HashedTokens(chunk.tokens), used=now)
            for chunk in chunks
        ]

    def _index_new_documents(self, tenant: str) -> None:
        if (documents := self._documents) is None:
            return
        scope, added = self._scope(tenant), documents.added(tenant)
        while added and (first := self._index.indexed(scope)) < added:
            numbers = range(first, min(first + 256, added))
            passages = {n: source for n in numbers if (source := documents.source(tenant, n))}
            chunks = self._prompts.chunks(list(passages.values()), tenant)
            self._index.add(self._records(chunks, tenant, ""), self._prompts.templates, (scope, numbers.stop))
            just_removed = [passage for n, passage in passages.items() if not documents.source(tenant, n)]
            self._index.remove([passage_id_of(passage, tenant) for passage in just_removed], documents=True)

    def _learn(self, pending: _PendingPrompt) -> None:
        tenant, epoch, namespace, outline, now, (version, matches), encode_later = pending
        try:
            self._index_new_documents(tenant)
            scope, tokens = self._scope(tenant), outline.text.tokens
            if version != self._index.version():  # Another request may have brought the same new text.
                known = self._index.candidates(scope, namespace, outline.text)
                matches = find_matches(known, outline, self._prompts.offset_decoder)
            analysis, learned = PromptAnalysis(outline, self._prompts.offset_decoder, matches), []
            seen = SeenPrompt(
                tenant,
                epoch,
                namespace,
                now,
                HashedTokens(tokens),
                outline.turns,
                outline.history,
                analysis.layout.parts,
            )
            if epoch != self._remover.epoch(tenant) or not (
                runs := self._traffic.see(seen, analysis.unknown)
            ):
                return
            for part, place in analysis.candidates(seen, runs, list(self._traffic.recent(seen))):
                text = HashedTokens(tokens[part.start : part.stop])
                learned.append(
                    PassageRecord(
                        digest(namespace, text.tokens.tolist()), scope, namespace, text, True, place, now
                    )
                )
            if learned:
                evicted = self._index.learn(learned, self._prompts.templates, tenant, epoch)
                if epoch == self._remover.epoch(tenant):
                    encode_later(self._attach_primers(list(map(_chunk, learned)), tenant, namespace))
                if evicted:
                    self._remover.follow()
        except Exception as error:  # No request waits for this, and the text merely stays unknown.
            log.warning("Nothing was learned from a prompt: %r", error)
