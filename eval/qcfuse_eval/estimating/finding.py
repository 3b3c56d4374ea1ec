"""The first half of an estimate: running a log's prompts through the service's finder, to get events.

The finder works on an in-memory passage index and on the log's clock, so the real store is never changed.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder, scope_of
from qcfuse.fusion.registry import resolve_method
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import count_characters, render_passage
from qcfuse.prompt.tokens import Chunk, ContextWindow, Prompt
from qcfuse.query import Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.server.service import Defaults
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passage_index import PassageIndex
from qcfuse.store.passage_tables import ALIKE, PassageTables
from qcfuse.store.removal import ForgetKV, PassageRemover
from qcfuse_eval.estimating.log import BadLines, Clock, cause_of, read_log
from qcfuse_eval.estimating.ragpulse import RagPulse

T = TypeVar("T")


_HEAD_BYTES = 16
"""Scanned keys are grouped by this many leading bytes. A scan's prefix is at least as long, or empty."""
_START_S = 1.0
"""The clock starts here, because the index takes a time of 0 to mean none."""
_SWEEPS_PER_TTL = 100
"""The service sweeps for expired text once a minute, but that would be most of an estimate's work."""


def _is_scanned(table: str, key: bytes) -> bool:
    """Whether a row is one of those that have no value, and are looked up by a prefix of their key."""
    return table in ("marks", "owners") or key.startswith(ALIKE)


class _MemoryTables:
    """As much of a `Transaction` as the index uses. Its numbers only grow, so appended rows stay sorted."""

    def __init__(self) -> None:
        self._values: dict[str, dict[bytes, bytes]] = defaultdict(dict)
        self._keys: dict[str, dict[bytes, list[bytes]]] = {"marks": {}, "owners": {}, "counters": {}}

    def get(self, table: str, key: bytes) -> bytes | None:
        return self._values[table].get(key)

    def put(self, table: str, key: bytes, value: bytes) -> None:
        if _is_scanned(table, key):
            self._keys[table].setdefault(key[:_HEAD_BYTES], []).append(key)
        else:
            self._values[table][key] = value

    def delete(self, table: str, key: bytes) -> None:
        self._values[table].pop(key, None)
        if _is_scanned(table, key) and (keys := self._keys[table].get(head := key[:_HEAD_BYTES])):
            keys.remove(key)
            if not keys:
                del self._keys[table][head]

    def scan(self, table: str, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        if not _is_scanned(table, prefix):
            return iter(self._values[table].items())
        return (
            (key, b"") for key in self._keys[table].get(prefix[:_HEAD_BYTES], ()) if key.startswith(prefix)
        )

    def first_keys(self, table: str, prefixes: Iterable[bytes], limit: int) -> list[list[bytes]]:
        """The first `limit` keys for each prefix, which must be exactly `_HEAD_BYTES` long."""
        return [keys[:limit] for keys in map(self._keys[table].get, prefixes) if keys]


class _MemoryIndex(PassageIndex):
    def __init__(self) -> None:
        super().__init__(Path())
        self._rows, self._lock = PassageTables(cast(Any, _MemoryTables())), threading.Lock()

    def exists(self) -> bool:
        return True

    def _run(self, work: Callable[[PassageTables], T], **_: bool) -> T:
        with self._lock:
            return work(self._rows)


class SimulatedRemover(PassageRemover):
    """A `PassageRemover` that takes the store's settings, but runs on the log's clock and touches no file."""

    def __init__(self, folder: StoreFolder, forget_kv: ForgetKV) -> None:
        super().__init__(folder, forget_kv, _MemoryIndex())
        self.time = 0.0

    def now(self) -> float:
        return self.time

    def _forget_files(self, passage_ids: Collection[str]) -> int:
        return 0


@dataclass(frozen=True)
class Traffic:
    """A log of requests, and the settings of the simulated service that receives them."""

    log: Path
    folder: StoreFolder
    defaults: Defaults
    rate: float
    """Requests a second, where the log has no times."""
    indexed: bool
    """Whether RAGPulse's passages are known beforehand."""


class RequestEvent(NamedTuple):
    """The event of a request, with the passages that were found in its prompt."""

    seconds: float
    prompt: Prompt
    method: str
    salt: str
    ratio: float | None


class EncodeEvent(NamedTuple):
    """The event of passages becoming due for encoding. `beforehand` means indexed before the log starts."""

    chunks: list[Chunk]
    method: str
    salt: str = ""
    beforehand: bool = False


class ExpireEvent(NamedTuple):
    """The event of passages expiring, which removes their KV."""

    passage_ids: set[str]


Event = RequestEvent | EncodeEvent | ExpireEvent | BadLines


def _stored_chunks(folder: StoreFolder, prompts: PromptBuilder) -> Iterator[Chunk]:
    """The default tenant's documents, and what it has precomputed."""
    if folder.exists():
        catalogue, index = Catalogue(folder.catalogue), PassageIndex(folder.passages)
        numbers = range(catalogue.added(DEFAULT_TENANT))
        sources = (catalogue.source(DEFAULT_TENANT, number) for number in numbers)
        yield from (prompts.chunk(source, DEFAULT_TENANT) for source in sources if source)
        for passage_id in sorted(index.passage_ids() - {known.passage_id for known in index.learned()}):
            for scope, text in index.texts([passage_id]):
                if scope == scope_of(DEFAULT_TENANT, prompts):
                    yield Chunk(tuple(text.tokens.tolist()), passage_id)


def _prompt(query: Query, prompts: PromptBuilder, window: ContextWindow, finder: Finder) -> Prompt:
    if query.template or (query.context == "retrieve" and query.passages is None):
        raise RequestError("An estimate cannot retrieve passages, or follow a template.")
    given = [
        query.messages,
        query.raw,
        query.chat_template_kwargs,
        *map(render_passage, query.passages or ()),
    ]
    window.check_characters(count_characters(given), "The request")
    if query.raw is None:
        chunks = prompts.chunks(query.passages, DEFAULT_TENANT) if query.passages else []
        chunks = finder.with_template_primer(chunks, DEFAULT_TENANT, query.salt)
        prompt = prompts.build(query.messages, chunks, query.chat_template_kwargs)
    else:
        prompt = prompts.build_raw(query.raw)
    window.room_for_answer(len(prompt.tokens), "The prompt", "")
    return prompt


def events_of(traffic: Traffic) -> Iterator[Event]:
    """Yield a log's events, and last its bad lines. Learned passages are encoded before the next request."""
    log, folder, defaults = traffic.log, traffic.folder, traffic.defaults
    prompts, bad = PromptBuilder(spec := ModelSpec.find(folder.settings.model)), BadLines()
    window, due = ContextWindow(spec.context_window, "context window"), list[Event]()

    def forget(passage_ids: Sequence[str]) -> int:
        due.append(ExpireEvent(set(passage_ids)))
        return 0

    def encode(query: Query, chunks: list[Chunk]) -> None:
        due.append(EncodeEvent(chunks, str(query.method), query.salt))

    pulse = RagPulse(log, prompts) if log.is_dir() else None
    known = list(_stored_chunks(folder, prompts))
    known += prompts.chunks(pulse.passages(), DEFAULT_TENANT) if pulse and traffic.indexed else []
    with closing(finder := Finder(folder, prompts, store := SimulatedRemover(folder, forget))):
        finder.add(known, DEFAULT_TENANT, "")
        yield EncodeEvent(
            finder.with_template_primer(known, DEFAULT_TENANT, ""), defaults.method, beforehand=True
        )
        clock, swept = Clock(log), 0.0
        for line, time, query in (
            pulse.requests(defaults, bad) if pulse else read_log(log, defaults, prompts, bad)
        ):
            if time is None:
                clock.seconds += 1 / traffic.rate
            else:
                clock.read(line, time)
            store.time = _START_S + clock.seconds
            if store.time - swept > folder.settings.learned_ttl / _SWEEPS_PER_TTL:
                swept = store.time
                store.expire()
                finder.sweep()
            try:
                prompt = _prompt(query, prompts, window, finder)
            except RequestError as error:
                bad.add(line, cause_of(error))
                continue
            if query.context == "find" and resolve_method(query.method):
                prompt = finder.find(prompt, DEFAULT_TENANT, query.salt, partial(encode, query), wait=False)
                finder.finish(DEFAULT_TENANT)
            yield from (event for event in due if isinstance(event, ExpireEvent))
            yield RequestEvent(clock.seconds, prompt, str(query.method), query.salt, query.ratio)
            yield from (event for event in due if isinstance(event, EncodeEvent))
            due.clear()
    yield bad
