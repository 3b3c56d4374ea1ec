"""Keeping the catalogue in step with the user's files, and searching it."""

import logging
import os
import shlex
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qcfuse.errors import DocumentError, StoreError
from qcfuse.models.embedder import DEFAULT_EMBEDDER, Embedder
from qcfuse.prompt.messages import Message, question_of, render_passage
from qcfuse.query import Query
from qcfuse.rag.catalogue import Catalogue, Document, ReleaseCallback, chunk_id
from qcfuse.rag.files import is_gone, read_bytes, walk
from qcfuse.rag.readers import READERS_VERSION, reader_for
from qcfuse.types import IndexReport, Passage, Source
from qcfuse.utils.hashing import digest
from qcfuse.utils.terminal import track

if TYPE_CHECKING:
    from qcfuse.rag.retriever import Retriever

log = logging.getLogger(__name__)

_CHARS_PER_MESSAGE = 400
_EXCHANGE_WEIGHTS = (0.5, 0.25)
"""The search weights of the exchanges before the question, latest first. The question's weight is 1."""
_CHUNKS_PER_COMMIT = 256
CHANGED, UNREACHABLE = "has changed since it was indexed", "is gone, or cannot be read"


def _count_by_folder(paths: Iterable[Path]) -> Counter[Path]:
    return Counter(folder for path in paths for folder in path.parents)


def check_not_emptied(
    roots: Sequence[Path], files: Sequence[Path], indexed: Sequence[Path], gone: Sequence[Path]
) -> None:
    """Raise if a folder has lost nearly all of its indexed files, as when a share is not mounted.

    `files` are the files under `roots` now, and `gone` are the `indexed` ones that no longer exist.
    """
    new_names = {path.name for path in set(files).difference(indexed)}
    present, kept = _count_by_folder(files), _count_by_folder(set(indexed).difference(gone))
    lost = _count_by_folder(path for path in gone if path.name not in new_names)  # The others have moved.
    for folder, count in sorted(lost.items()):
        is_root = folder in roots
        # A subfolder that has vanished, or has lost its only file, is taken to be a deliberate removal.
        if not is_root and (
            count == 1 or not os.path.lexists(folder) or set(roots).isdisjoint(folder.parents)
        ):
            continue
        if present[folder] * (5 if kept[folder] else 2) <= count:
            raise DocumentError(
                f"{folder} is empty or nearly so, and {count:,} of its indexed documents are missing. "
                "Nothing was changed. If it is a share, mount it. To remove its documents on purpose, run "
                f"`qcfuse store remove {shlex.quote(str(folder))}` with the same --store and --tenant "
                "(in Python, `remove`)."
            )


def weighted_texts(messages: Sequence[Message]) -> list[tuple[str, float]]:
    """The texts to search with, and their weights: the question, then the exchanges before it.

    A follow-up such as "How do I fix it?" finds nothing useful alone.
    """
    user_turns = [index for index, message in enumerate(messages) if message["role"] == "user"][::-1]
    texts = [(question_of(messages), 1.0)]
    for end, start, weight in zip(user_turns, user_turns[1:], _EXCHANGE_WEIGHTS, strict=False):
        spoken = (m for m in messages[start:end] if m["role"] in ("user", "assistant"))
        starts = ((message["content"] or "")[:_CHARS_PER_MESSAGE] for message in spoken)
        if text := "\n".join(starts)[: 2 * _CHARS_PER_MESSAGE].strip():
            texts.append((text, weight))
    return texts


def fingerprint(data: bytes, version: int = int(READERS_VERSION)) -> str:
    """Hash a file's bytes together with the readers' version. Version 1 is left out of the hash."""
    return digest(data, str(version)) if version > 1 else digest(data)


def is_same_file(data: bytes, indexed: str) -> bool:
    """Whether `data` has the fingerprint `indexed` under any version of the readers."""
    return any(fingerprint(data, version) == indexed for version in range(int(READERS_VERSION), 0, -1))


def outdated_files(catalogue: Catalogue, tenant: str, sources: Iterable[Source]) -> dict[str, str]:
    """Map each source's file that no longer matches the index to `CHANGED` or `UNREACHABLE`."""
    found = {}
    for path in dict.fromkeys(source.path for source in sources):
        if path and (document := catalogue.document(tenant, path)):
            try:
                status = Path(path).stat()
                version = status.st_ino, status.st_size, status.st_ctime_ns
                if not _is_unchanged(path, document.fingerprint, version):
                    found[path] = CHANGED
            except (OSError, DocumentError):
                found[path] = UNREACHABLE
    return found


def warn_of_outdated(catalogue: Catalogue, tenant: str, sources: Iterable[Source]) -> None:
    for path, state in outdated_files(catalogue, tenant, sources).items():
        log.warning("%s %s, so this is from its earlier text. Index it again, or remove it.", path, state)


@lru_cache(4096)
def _is_unchanged(path: str, indexed: str, _status: tuple[int, ...]) -> bool:
    """Compare a file with its fingerprint. `_status` only keys the cache, so a changed file is reread."""
    return Path(path).is_file() and is_same_file(read_bytes(Path(path)), indexed)


class Corpus:
    """Indexes, removes and searches documents. It needs an embedder, but no language model.

    `forget` is called with the passage ids of removed chunks, so that their KV can be removed too.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        forget: ReleaseCallback = lambda *_: None,
        embedder: str | None = None,
        device: str | None = None,
    ) -> None:
        self.catalogue, self._forget, self._device = catalogue, forget, device
        if embedder and Path(embedder).expanduser().is_dir():
            embedder = str(Path(embedder).expanduser().resolve())
        self._requested_embedder = embedder
        self._embedder_name()  # It raises if the store has another embedder.
        self._embedder: Embedder | None = None
        self._retrievers: dict[str, Retriever] = {}
        self._lock = threading.Lock()

    def embedder(self) -> Embedder:
        with self._lock:
            if self._embedder is None:
                self._embedder = Embedder(self._embedder_name(), self._device)
                self._requested_embedder = self._embedder_name()
            return self._embedder

    def search(self, query: Query) -> list[Source]:
        if not self.catalogue.totals(query.tenant).chunks:
            return []
        # Imported here, so that callers who bring their own passages need neither FAISS nor Tantivy.
        from qcfuse.rag.retriever import QueryText, Retriever

        with self._lock:
            if query.tenant not in self._retrievers:
                self._retrievers[query.tenant] = Retriever(self.catalogue, query.tenant)
        texts = [(query.query, 1.0)] if query.query else weighted_texts(query.messages)
        turns = [QueryText(text, self._embed_query(text), weight) for text, weight in texts]
        return self._retrievers[query.tenant].search(turns, query.top_k, query.filter, query.min_score)

    def add(self, roots: Sequence[Path], tenant: str, progress: bool) -> tuple[IndexReport, list[int]]:
        """Index what has changed under `roots`. Also returns the numbers of all the chunks there."""
        report = IndexReport()
        files = list(dict.fromkeys(path for root in roots for path in walk(root, report.skipped)))
        indexed = list(map(Path, self.under(roots, tenant)))
        gone = list(filter(is_gone, indexed))
        check_not_emptied(roots, files, indexed, gone)
        pending: list[tuple[Document, list[Passage]]] = []
        for path in track(files, "Reading and embedding", enabled=progress):
            try:
                pending += self._read_if_changed(path, tenant, report)
            except DocumentError as error:
                kept = self.catalogue.document(tenant, str(path)) and not is_gone(path)
                report.skipped[str(path)] = f"{error} (its earlier text is kept)" if kept else str(error)
            if sum(len(chunks) for _, chunks in pending) >= _CHUNKS_PER_COMMIT:
                self.put(tenant, pending)
                pending = []
        self.put(tenant, pending)
        report.removed = self.remove(tenant, list(map(str, gone)))

        for name, reason in report.skipped.items():
            log.warning("Skipped %s: %s.", name, reason)
        documents = (self.catalogue.document(tenant, str(path)) for path in files)
        numbers = list(dict.fromkeys(n for document in documents if document for n in document.chunks))
        report.chunks = len(numbers)
        return report, numbers

    def chunks(self, sections: Sequence[Passage]) -> list[Passage]:
        return list(self.chunks_lazily(sections))

    def chunks_lazily(self, sections: Sequence[Passage]) -> Iterator[Passage]:
        from qcfuse.rag.chunker import CHUNK_TOKENS, split_lazily

        embedder = self.embedder()
        limit = min(CHUNK_TOKENS, embedder.max_tokens)
        for section in sections:
            yield from split_lazily(section, embedder.count_tokens, limit)

    def vectors(self, tenant: str, chunks: Sequence[Passage]) -> dict[str, bytes]:
        """The chunks' embeddings by chunk id, for `put`. Only new chunks are embedded."""
        self.catalogue.database.require_writable()  # Fail before the slow embedding.
        vectors = self.catalogue.known_vectors(tenant, chunks)
        if new := {chunk_id(chunk): chunk for chunk in chunks if chunk_id(chunk) not in vectors}:
            vectors.update(zip(new, self._embed(new.values()), strict=True))
            self.catalogue.set_setting_once("embedder", self._embedder_name())
            self._embedder_name()  # It raises if another process has just set another embedder.
        return vectors

    def put(
        self,
        tenant: str,
        documents: Sequence[tuple[Document, list[Passage]]],
        vectors: dict[str, bytes] | None = None,
    ) -> None:
        """Add or replace chunked documents in one transaction."""
        if not documents:
            return
        vectors = vectors or self.vectors(tenant, [chunk for _, chunks in documents for chunk in chunks])
        self.catalogue.update(tenant, put=documents, vectors=vectors)
        self._update_indexes(tenant)
        self.catalogue.release(self._forget)

    def reembed(self, tenant: str, numbers: Sequence[int]) -> None:
        for start in range(0, len(numbers), _CHUNKS_PER_COMMIT):
            batch = numbers[start : start + _CHUNKS_PER_COMMIT]
            chunks = {number: chunk for number in batch if (chunk := self.catalogue.source(tenant, number))}
            self.catalogue.replace_vectors(
                tenant, dict(zip(chunks, self._embed(chunks.values()), strict=True))
            )

    def under(self, roots: Sequence[Path], tenant: str) -> list[str]:
        """The ids of the indexed files at or under `roots`."""
        wanted = set(roots)
        return [
            document.id
            for document in self.catalogue.documents(tenant)
            if document.path and not wanted.isdisjoint([Path(document.path), *Path(document.path).parents])
        ]

    def remove(self, tenant: str, ids: Sequence[str]) -> int:
        """Remove documents, and return how many existed. Also finishes any interrupted removal."""
        present = [name for name in dict.fromkeys(ids) if self.catalogue.document(tenant, name)]
        if present:
            self.catalogue.update(tenant, remove=present)
            self._update_indexes(tenant)
        if self.catalogue.database.writable:
            self.catalogue.release(self._forget)
        return len(present)

    def _read_if_changed(
        self, path: Path, tenant: str, report: IndexReport
    ) -> list[tuple[Document, list[Passage]]]:
        reader = reader_for(path)
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise DocumentError("it is a broken link, or not a regular file that can be reached")
        data = read_bytes(path)
        document = Document(str(path), str(path), fingerprint(data))
        known = self.catalogue.document(tenant, document.id)
        if known and known.fingerprint == document.fingerprint:
            report.unchanged += 1
            return []
        chunks = self.chunks(reader(data))
        if known:
            before = {getattr(self.catalogue.source(tenant, number), "id", None) for number in known.chunks}
            if is_same_file(data, known.fingerprint) and before == set(map(chunk_id, chunks)):
                report.unchanged += 1  # Only the readers have changed.
            else:
                report.changed += 1
        elif chunks:
            report.added += 1
        else:
            raise DocumentError("it holds no text")
        return [(document, chunks)]

    def _update_indexes(self, tenant: str) -> None:
        """Update the search indexes now if they are loaded, so that the next question does not wait."""
        if retriever := self._retrievers.get(tenant):
            with suppress(StoreError):  # The change is committed. The next search reports the error.
                retriever.catch_up()

    def _embed_query(self, text: str) -> NDArray[np.float32]:
        from qcfuse.rag.chunker import split

        embedder = self.embedder()
        pieces = split(Passage(text), embedder.count_tokens, embedder.max_tokens)
        return embedder.query([piece.text for piece in pieces] or [text])

    def _embed(self, chunks: Iterable[Passage]) -> list[bytes]:
        vectors = self.embedder().documents([render_passage(chunk) for chunk in chunks])
        return [vector.astype("<f4").tobytes() for vector in vectors]

    def _embedder_name(self) -> str:
        saved, asked = self.catalogue.setting("embedder"), self._requested_embedder
        if saved and asked and saved != asked:
            raise StoreError(f"This store was embedded with {saved!r}. To use {asked!r}, make a new store.")
        return saved or asked or DEFAULT_EMBEDDER
