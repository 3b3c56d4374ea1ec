"""The first half of an estimate: a log's prompts through the service's own finder."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder, scope_of
from qcfuse.methods.registry import resolve_method
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import count_characters
from qcfuse.prompt.passages import render
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.prompt.window import Window
from qcfuse.query import Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.server.service import Defaults
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passages.index import PassageIndex
from qcfuse_eval.estimating.clock import Clock
from qcfuse_eval.estimating.log import BadLines, cause_of, read_log
from qcfuse_eval.estimating.memory import Imagined
from qcfuse_eval.estimating.ragpulse import RagPulse

_START_S = 1.0
"""The index takes a time of 0 for none."""
_SWEEPS_A_LIFE = 100
"""The service looks for expired text once a minute, which would be most of an estimate's work."""


@dataclass(frozen=True)
class Traffic:
    """A log, and the service that is imagined to get it."""

    log: Path
    folder: StoreFolder
    defaults: Defaults
    rate: float
    """Requests a second, where the log has no times."""
    indexed: bool
    """Whether RAGPulse's passages are known beforehand."""


class Asked(NamedTuple):
    seconds: float
    prompt: Prompt
    method: str
    salt: str
    ratio: float | None


class Encoded(NamedTuple):
    chunks: list[Chunk]
    method: str
    salt: str = ""
    beforehand: bool = False


class Expired(NamedTuple):
    owners: set[str]


Event = Asked | Encoded | Expired | BadLines


def _stored_chunks(folder: StoreFolder, prompts: PromptBuilder) -> Iterator[Chunk]:
    """The default tenant's documents, and what it has precomputed."""
    if folder.exists():
        catalogue, index = Catalogue(folder.catalogue), PassageIndex(folder.passages)
        numbers = range(catalogue.added(DEFAULT_TENANT))
        sources = (catalogue.source(DEFAULT_TENANT, number) for number in numbers)
        yield from (prompts.chunk(source, DEFAULT_TENANT) for source in sources if source)
        for owner in sorted(index.owners() - {known.owner for known in index.learned()}):
            for scope, text in index.texts([owner]):
                if scope == scope_of(DEFAULT_TENANT, prompts):
                    yield Chunk(tuple(text.tokens.tolist()), owner)


def _prompt(query: Query, prompts: PromptBuilder, window: Window, finder: Finder) -> Prompt:
    if query.template or (query.context == "retrieve" and query.passages is None):
        raise RequestError("An estimate cannot retrieve passages, or follow a template.")
    given = [query.messages, query.raw, query.chat_template_kwargs, *map(render, query.passages or ())]
    window.check_characters(count_characters(given), "The request")
    if query.raw is None:
        chunks = prompts.chunks(query.passages, DEFAULT_TENANT) if query.passages else []
        chunks = finder.with_company(chunks, DEFAULT_TENANT, query.salt)
        prompt = prompts.build(query.messages, chunks, query.chat_template_kwargs)
    else:
        prompt = prompts.build_raw(query.raw)
    window.room_after(len(prompt.tokens), "The prompt", "")
    return prompt


def events_of(traffic: Traffic) -> Iterator[Event]:
    """What a request teaches is encoded before the next one comes. The bad lines come last."""
    log, folder, defaults = traffic.log, traffic.folder, traffic.defaults
    prompts, bad = PromptBuilder(spec := ModelSpec.find(folder.settings.model)), BadLines()
    window, due = Window(spec.context_window, "context window"), list[Event]()

    def forget(owners: Sequence[str]) -> int:
        due.append(Expired(set(owners)))
        return 0

    def encode(query: Query, chunks: list[Chunk]) -> None:
        due.append(Encoded(chunks, str(query.method), query.salt))

    pulse = RagPulse(log, prompts) if log.is_dir() else None
    known = list(_stored_chunks(folder, prompts))
    known += prompts.chunks(pulse.passages(), DEFAULT_TENANT) if pulse and traffic.indexed else []
    with closing(finder := Finder(folder, prompts, store := Imagined(folder, forget))):
        finder.add(known, DEFAULT_TENANT, "")
        yield Encoded(finder.with_company(known, DEFAULT_TENANT, ""), defaults.method, beforehand=True)
        clock, swept = Clock(log), 0.0
        for line, time, query in (
            pulse.requests(defaults, bad) if pulse else read_log(log, defaults, prompts, bad)
        ):
            if time is None:
                clock.seconds += 1 / traffic.rate
            else:
                clock.read(line, time)
            store.time = _START_S + clock.seconds
            if store.time - swept > folder.settings.learned_ttl / _SWEEPS_A_LIFE:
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
            yield from (event for event in due if isinstance(event, Expired))
            yield Asked(clock.seconds, prompt, str(query.method), query.salt, query.ratio)
            yield from (event for event in due if isinstance(event, Encoded))
            due.clear()
    yield bad
