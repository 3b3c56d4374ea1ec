"""The routes that change the store: `/v1/documents`, `/v1/precompute` and `/v1/forget`.

They take text, and never a path.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query
from starlette.convertors import PathConvertor, register_url_convertor

from qcfuse.config import DEFAULT_METHOD
from qcfuse.errors import QCFuseError, RequestError
from qcfuse.fusion.registry import resolve_method
from qcfuse.prompt.messages import as_sources
from qcfuse.rag.catalogue import Document
from qcfuse.server.schemas import MAX_LABEL_CHARACTERS, AddDocuments, Forget, Precompute
from qcfuse.server.service import Service, ServiceDep, TenantDep
from qcfuse.store.removal import UNSHARED_WARNING
from qcfuse.types import Passage, Source
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)
T = TypeVar("T")


_EMBEDDED_PER_STEP = 4
_ENCODED_PER_STEP = {"cpu": 1, "cuda": 8}
_KV_STAYS = "The KV of the chunks that left will be removed as soon as that works"
_KV_LATER = "The missing KV will be computed when it is asked for"


@dataclass
class StoreChange:
    """One request's change to a tenant's store.

    It runs in short steps, between which chats go first and the client may leave. Once it has been committed,
    a failure is only reported in `warning`.
    """

    service: Service
    tenant: str
    encoded: int = 0
    warning: str | None = None
    stored: list[Document] = field(default_factory=list)

    async def add(self, sources: Sequence[Source]) -> None:
        """Embed the documents, commit them together, and then compute their KV."""
        corpus = self.service.runtime.corpus
        documents = [(_document(source), list[Passage]()) for source in sources]
        vectors: dict[str, bytes] = {}

        def embed_batch(chunks: Iterator[Passage]) -> list[Passage]:
            batch = list(islice(chunks, _EMBEDDED_PER_STEP))
            vectors.update(corpus.vectors(self.tenant, batch))
            return batch

        for number, (source, (_, chunks)) in enumerate(zip(sources, documents, strict=True), 1):
            pending = corpus.chunks_lazily([Passage(source.text, source.title, metadata=source.metadata)])
            while batch := await self._step(embed_batch, pending):
                chunks += batch
            if not chunks:
                raise RequestError(f"Document {number} holds no text.")
        wanted = {document.id: document.fingerprint for document, _ in documents}
        await self._step(self._commit, partial(corpus.put, self.tenant, documents, vectors), wanted)
        by_id = {document.id: document for document in self.stored}
        self.stored = [by_id[document.id] for document, _ in documents if document.id in by_id]
        numbers = list(dict.fromkeys(number for document in self.stored for number in document.chunks))
        try:
            # Load each chunk by its number, so that one that is removed meanwhile is skipped.
            await self.precompute(numbers, partial(corpus.catalogue.source, self.tenant))
        except QCFuseError as error:
            self._warn(_KV_LATER, error)

    async def remove(self, name: str) -> bool:
        """Remove a document, and return whether it existed."""
        corpus = self.service.runtime.corpus

        def work() -> bool:
            if present := corpus.catalogue.document(self.tenant, name) is not None:
                self._commit(partial(corpus.remove, self.tenant, [name]), {name: None})
            return present

        return await self._step(work)

    async def forget(self, passages: Sequence[Passage]) -> int:
        def work() -> int:
            removed = self.service.runtime.forget(passages, self.tenant)
            self._check_shared()
            return removed

        return await self._step(work)

    async def precompute(
        self,
        items: Sequence[T],
        load: Callable[[T], Passage | None],
        method: str | None = None,
        salt: str = "",
    ) -> None:
        runtime, default = self.service.runtime, self.service.defaults.method
        if method is None:
            method = default if resolve_method(default) else DEFAULT_METHOD
        size = _ENCODED_PER_STEP[runtime.device.type]
        for start in range(0, len(items), size):
            encode = partial(runtime.precompute, items[start : start + size], load, numbered_from=start + 1)
            self.encoded += await self._step(encode, method, self.tenant, salt)

    async def _step(self, work: Callable[..., T], *args: Any) -> T:
        return await self.service.workers.index(self.tenant, work, *args)

    def _commit(self, change: Callable[[], object], wanted: dict[str, str | None]) -> None:
        """Run `change`. `wanted` has each document's fingerprint afterwards, or None if it is removed."""
        failure = None
        try:
            change()
        except QCFuseError as error:  # The commit may have succeeded, and only the KV's removal failed.
            failure = error
        self.service.runtime.drop_removed_text()
        found = [self.service.runtime.corpus.catalogue.document(self.tenant, name) for name in wanted]
        if failure:
            if [document and document.fingerprint for document in found] != list(wanted.values()):
                raise failure
            self._warn(_KV_STAYS, failure)
        self.stored = list(filter(None, found))
        self._check_shared()

    def _check_shared(self) -> None:
        if self.service.runtime.remover.is_unshared():
            self._add_warning(UNSHARED_WARNING)

    def _warn(self, consequence: str, error: QCFuseError) -> None:
        log.warning("%s", warning := f"{consequence}: {error}")
        self._add_warning(warning)

    def _add_warning(self, warning: str) -> None:
        self.warning = f"{self.warning} {warning}" if self.warning else f"The change was made. {warning}"


def _document(source: Source) -> Document:
    content = digest(source.title or "", source.text, json.dumps(source.metadata, sort_keys=True))
    return Document(source.id or f"doc-{content}", None, content)


class _AnyId(PathConvertor):
    regex = "(?s:.*)"  # The default pattern for a path stops at a newline.


register_url_convertor("any_id", _AnyId())
router = APIRouter(prefix="/v1")

Json = dict[str, Any]


def _summary(document: Document) -> Json:
    return {"id": document.id, "object": "document", "path": document.path, "chunks": len(document.chunks)}


def _with_warning(change: StoreChange, body: Json) -> Json:
    return {**body, "warning": change.warning} if change.warning else body


@router.post("/documents")
async def add_documents(body: AddDocuments, service: ServiceDep, tenant: TenantDep) -> Json:
    change = StoreChange(service, tenant)
    await change.add(as_sources(body.documents))
    data = list(map(_summary, change.stored))
    return _with_warning(change, {"object": "list", "data": data, "encoded": change.encoded})


@router.get("/documents")
def list_documents(
    service: ServiceDep,
    tenant: TenantDep,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(max_length=MAX_LABEL_CHARACTERS)] = None,
) -> Json:
    found = service.runtime.corpus.catalogue.documents(tenant, after, limit + 1)
    page = [_summary(document) for document in found[:limit]]
    last = page[-1]["id"] if page else None
    return {"object": "list", "data": page, "has_more": len(found) > limit, "last_id": last}


@router.delete("/documents/{name:any_id}")
async def remove_document(name: str, service: ServiceDep, tenant: TenantDep) -> Json:
    change = StoreChange(service, tenant)
    if not await change.remove(name):
        raise HTTPException(404, f"There is no document {name!r:.80}.")
    return _with_warning(change, {"id": name, "object": "document", "deleted": True})


@router.post("/precompute")
async def precompute(body: Precompute, service: ServiceDep, tenant: TenantDep) -> Json:
    passages, change = as_sources(body.documents), StoreChange(service, tenant)
    await change.precompute(passages, lambda passage: passage, body.method, body.cache_salt or "")
    return {"passages": len(passages), "encoded": change.encoded}


@router.post("/forget")
async def forget(body: Forget, service: ServiceDep, tenant: TenantDep) -> Json:
    passages, change = as_sources(body.documents), StoreChange(service, tenant)
    return _with_warning(change, {"passages": len(passages), "removed": await change.forget(passages)})
