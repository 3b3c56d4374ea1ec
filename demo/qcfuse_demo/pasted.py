"""Remembering recently pasted prompts, to tell the page why nothing was learned from one."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, NamedTuple

import numpy as np
from fastapi import Depends, Request

from qcfuse.config import DEFAULT_TENANT
from qcfuse.prompt.matching import MIN_SHARED, HashedTokens, cover
from qcfuse.prompt.tokens import Prompt
from qcfuse.query import Query
from qcfuse.server.service import Service
from qcfuse.utils.trace import Trace

_REMEMBERED = 32


class _Paste(NamedTuple):
    query: Query
    text: str
    epoch: str
    time: float


class PasteHistory:
    """The recent prompts. Like the learner's, they stay in memory until they expire or text is removed."""

    def __init__(self, service: Service) -> None:
        self._service, self._runtime = service, service.runtime
        self._pastes: deque[_Paste] = deque(maxlen=_REMEMBERED)

    def learned(self) -> dict[str, str]:
        """The learned texts by id, after waiting for all queued prompts to be learned from."""
        return {entry.id: entry.text for entry in self._runtime.finder.learned(DEFAULT_TENANT)}

    def lesson(self, query: Query, prompt: Prompt, epoch: str, known_before: dict[str, str]) -> str:
        """Remember a prompt that has run, and explain what was learned from it or why nothing was."""
        if not self._runtime.folder.settings.learned_ttl:
            return "Nothing is learned, since --learned-ttl is 0."
        if not prompt.find_mode:
            return f"Nothing is found or learned with the method {query.method}."
        text, earlier = query.messages[0]["content"], [paste.text for paste in self._current()]
        self._pastes.append(_Paste(query, text, epoch, self._runtime.remover.now()))
        if self.learned().keys() - known_before:
            return "Text of this prompt was learned, and will be found in the next one that has it."
        unknown = np.ones(len(prompt.tokens), bool)
        unknown[list(prompt.context)] = False
        whole, others = HashedTokens(prompt.tokens), (self._tokens(old) for old in earlier if old != text)
        shared = max((run.length for other in others for run in cover(whole.runs(other), unknown)), default=0)
        if shared >= MIN_SHARED:
            cause = (
                f"the {shared} tokens that it shares with an earlier prompt were taken for instructions or "
                "for the user's own words. A passage comes back as whole sentences, with other passages "
                "around it or after another question"
            )
        elif text in earlier:
            cause = "the same prompt counts only once. Send its passages with another question"
        else:
            cause = (
                f"its new text has come only once, and {MIN_SHARED} tokens in a row must come twice. "
                "Send it again with another question"
            )
        return f"Nothing was learned from this prompt: {cause}."

    @asynccontextmanager
    async def keeping_unrelated(self, removed: Sequence[str] = ()) -> AsyncIterator[None]:
        """Wrap a removal, which makes the learner drop all prompts, and then replay the unrelated ones.

        `removed` has the texts that are being removed, other than learned ones.
        """
        workers = self._service.workers
        pastes, before = await workers.index(DEFAULT_TENANT, lambda: (self._current(), self.learned()))
        yield
        await workers.index(DEFAULT_TENANT, self._replay, pastes, removed, before)

    def _replay(self, pastes: list[_Paste], removed: Sequence[str], before: dict[str, str]) -> None:
        self._current()
        gone = [*removed, *(before[name] for name in before.keys() - self.learned())]
        grams = [self._tokens(text).grams for text in gone]
        epoch = self._runtime.remover.epoch(DEFAULT_TENANT)
        for paste in pastes:
            paste_grams = self._tokens(paste.text).grams
            is_affected = any(text.strip() in paste.text for text in gone) or any(
                np.isin(paste_grams, g).any() for g in grams
            )
            if paste.epoch != epoch and not is_affected:
                self._runtime.request(paste.query, Trace())
                self._pastes.append(paste._replace(epoch=epoch))
        self._runtime.finder.finish(DEFAULT_TENANT)

    def _current(self) -> list[_Paste]:
        remover = self._runtime.remover
        epoch = remover.epoch(DEFAULT_TENANT)
        oldest = remover.now() - self._runtime.folder.settings.learned_ttl
        pastes = [paste for paste in self._pastes if paste.epoch == epoch and paste.time >= oldest]
        self._pastes = deque(pastes, _REMEMBERED)
        return pastes

    def _tokens(self, text: str) -> HashedTokens:
        return HashedTokens(self._runtime.prompts.text_tokens(text))


async def _pasted(request: Request) -> PasteHistory:
    return request.app.state.pasted


Recent = Annotated[PasteHistory, Depends(_pasted)]
