"""The passage index: the tokens of every passage that find mode can find, looked up by fingerprint."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TypeVar

from qcfuse.prompt.matching import GRAM, MIN_SHARED, HashedTokens
from qcfuse.prompt.similarity import TemplateMiner
from qcfuse.store import passage_tables
from qcfuse.store.database import DATA_FILE, CorruptDatabase, Database
from qcfuse.store.passage_tables import (
    TABLES,
    PassageRecord,
    PassageTables,
    RemovalLog,
    fingerprint_keys,
    group_by_template,
    tenant_key,
)
from qcfuse.utils.files import ScratchFolder, locked, make_folder
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_LEARNED_TOKENS = 10**7
SHORT_TOKENS = 2 * MIN_SHARED
"""A text with fewer tokens than this may occur inside another without sharing a fingerprint with it."""

_PASSAGES_PER_FINGERPRINT = 4
_FINGERPRINTS_PER_CANDIDATE = 2
_MIN_INNER_TOKENS = 3
_INDEXED = b"documents of "


def _overlaps(text: HashedTokens, other: HashedTokens) -> bool:
    """Whether enough of one text occurs in the other to be found there."""
    return sum(run.length for run in text.runs(other) if run.length >= GRAM) >= MIN_SHARED


def epoch_after(count: int, tenant: str) -> str:
    """The cache epoch of a tenant after `count` removals of its text."""
    return digest(tenant, [count])


def trim_learned(rows: PassageTables) -> list[str]:
    """Evict the oldest learned passages beyond `MAX_LEARNED_TOKENS`, and return their ids."""
    gone = []
    while rows.counter(b"learned tokens") > MAX_LEARNED_TOKENS:
        gone.append(rows.remove(*rows.numbers("learned", b"", 1)))
    passage_tables.log_removed(rows, gone)
    return gone


class PassageIndex:
    """A store's passage index, which is created at its first write. Threads and processes may share it."""

    def __init__(self, folder: Path, scratch: ScratchFolder | None = None) -> None:
        self._folder, self._scratch = folder, scratch
        self._database: Database | None = None

    @classmethod
    def writable(cls, folder: Path) -> "PassageIndex":
        """Open the index or, if the store is read-only, a temporary copy that lasts as long as the object."""
        if os.access(folder.parent, os.W_OK):
            return cls(folder)
        scratch = ScratchFolder()
        (copy := scratch.path / folder.name).mkdir()  # The scratch folder itself is locked.
        if (folder / DATA_FILE).exists():
            shutil.copyfile(folder / DATA_FILE, copy / DATA_FILE)
        return cls(copy, scratch)

    def exists(self) -> bool:
        return (self._folder / DATA_FILE).exists()

    def candidates(self, scope: bytes, namespace: bytes, text: HashedTokens) -> list[PassageRecord]:
        """The passages that share most fingerprints with `text`. The work depends only on its length."""
        keys = [key + namespace for key in fingerprint_keys(scope, text)]

        def work(rows: PassageTables) -> list[PassageRecord]:
            votes: Counter[bytes] = Counter()
            for found in rows.tables.first_keys("marks", keys, _PASSAGES_PER_FINGERPRINT):
                for key in found:
                    votes[key[-8:]] += 1 if len(found) > 1 else _PASSAGES_PER_FINGERPRINT
            limit = len(keys) // _FINGERPRINTS_PER_CANDIDATE + 1
            best = (rows.get(number) for number, _ in votes.most_common(limit))
            return [record for record in best if (record.scope, record.namespace) == (scope, namespace)]

        return self.read(work) or []

    def version(self) -> tuple[int, int] | None:
        """A value that changes whenever a passage is added or removed."""
        return self.read(lambda rows: (rows.last_number(), passage_tables.read_removal_log(rows, None).end))

    def indexed(self, scope: bytes) -> int:
        """The number of the first chunk of the catalogue that has not been added."""
        return self.read(lambda rows: rows.counter(_INDEXED + scope)) or 0

    def add(
        self,
        passages: Sequence[PassageRecord],
        templates: TemplateMiner,
        indexed: tuple[bytes, int] | None = None,
    ) -> list[PassageRecord]:
        """Add precomputed passages or, given a scope and how far it is now `indexed`, document chunks.

        Returns the earlier passages that turn out to share a template with them.
        """

        def work(rows: PassageTables) -> list[PassageRecord]:
            if indexed:
                rows.set_counter(_INDEXED + indexed[0], indexed[1])
            numbers = [rows.add(record, document=bool(indexed)) for record in passages]
            return group_by_template(rows, numbers, templates)

        return self.write(work)

    def learn(
        self, passages: Sequence[PassageRecord], templates: TemplateMiner, tenant: str, epoch: str
    ) -> list[str]:
        """Add learned passages, unless `epoch` has ended. Returns the ids of those evicted for room."""

        def work(rows: PassageTables) -> list[str]:
            is_current = epoch == epoch_after(passage_tables.removal_count(rows, tenant), tenant)
            for record in passages if is_current else ():
                rows.set_tenant(record.scope, tenant_key(tenant))
                group_by_template(rows, [rows.add(record)], templates)
            return trim_learned(rows)

        return self.write(work)

    def template_primers(
        self, passage_ids: Sequence[str], scope: bytes, namespace: bytes
    ) -> list[tuple[int, ...]]:
        """Each passage's template primer, which is empty if it is unknown or has no template."""

        def work(rows: PassageTables) -> list[tuple[int, ...]]:
            numbers = (rows.number_of(passage_id, scope, namespace) for passage_id in passage_ids)
            kinds = (rows.kind_of(number) if number else None for number in numbers)
            return [kind.template_primer if kind else () for kind in kinds]

        return self.read(work) or [()] * len(passage_ids)

    def touch(self, passage_ids: Collection[str], now: float) -> None:
        """Note that these learned passages were found."""
        self.write(lambda rows: rows.touch([n for id_ in passage_ids for n in rows.numbers_of(id_)], now))

    def unused(self, before: float, now: float) -> set[str]:
        """The ids of learned passages not found since `before`. Any without a time is stamped `now`."""

        def work(rows: PassageTables) -> tuple[set[str], list[bytes]]:
            uses = rows.uses().items()
            expired = {rows.get(number).passage_id for number, used in uses if 0 < used < before}
            return expired, [number for number, used in uses if not used]

        passage_ids, undated = self.read(work) or (set(), [])
        if undated:
            self.write(lambda rows: rows.touch(rows.uses().keys() & undated, now))
        return passage_ids

    def learned(self) -> list[PassageRecord]:
        return self.read(lambda rows: list(map(rows.get, rows.uses()))) or []

    def passage_ids(self) -> set[str]:
        found = self.read(lambda rows: {rows.get(n).passage_id for n in rows.numbers("passages", b"")})
        return found or set()

    def absent(self, passage_ids: Collection[str]) -> list[str]:
        return self.read(lambda rows: [id_ for id_ in passage_ids if not rows.numbers_of(id_)]) or []

    def texts(self, passage_ids: Iterable[str]) -> list[tuple[bytes, HashedTokens]]:
        """The scope and tokens of each row that these passages have."""
        found = (
            self.read(lambda rows: [rows.get(n) for id_ in passage_ids for n in rows.numbers_of(id_)]) or []
        )
        return [(record.scope, record.text) for record in found]

    def learned_from(self, texts: Sequence[tuple[bytes, HashedTokens]]) -> set[str]:
        """The ids of the learned passages, under any salt, that hold a part of one of these texts."""

        def near(scope: bytes, text: HashedTokens, rows: PassageTables) -> list[PassageRecord]:
            found = {number for key in fingerprint_keys(scope, text) for number in rows.numbers("marks", key)}
            return [rows.get(number) for number in found if rows.tables.get("learned", number) is not None]

        passage_ids, short = set(), set()
        for scope, text in texts:
            alike = self.read(partial(near, scope, text)) or []
            passage_ids |= {
                record.passage_id
                for record in alike
                if record.scope == scope and _overlaps(text, record.text)
            }
            # A text's first and last tokens merge with what stands around it.
            if _MIN_INNER_TOKENS <= len(inner := text.tokens[1:-2]) < SHORT_TOKENS:
                short.add((scope, inner.tobytes()))
        for record in self.learned() if short else ():
            tokens = record.text.tokens.tobytes()
            if any(scope == record.scope and inner in tokens for scope, inner in short):
                passage_ids.add(record.passage_id)
        return passage_ids

    def learned_in_other_scopes(self, scopes: Collection[bytes], tenant: str) -> set[str]:
        """The ids of the tenant's learned passages in other scopes, that is, of other tokenizers."""
        others = (self.read(lambda rows: rows.scopes_of(tenant_key(tenant))) or set()).difference(scopes)
        return {known.passage_id for known in self.learned() if known.scope in others} if others else set()

    def remove(self, passage_ids: Collection[str], *, documents: bool = False) -> None:
        """Remove these passages, and log them all, even those that the index does not have."""

        def work(rows: PassageTables) -> None:
            rows.remove_passages(passage_ids, documents=documents)
            passage_tables.log_removed(rows, passage_ids)

        if passage_ids:
            self.write(work)

    def removed(self, since: int | None) -> RemovalLog:
        return self.read(lambda rows: passage_tables.read_removal_log(rows, since)) or RemovalLog()

    def epoch(self, tenant: str) -> str:
        return epoch_after(self.read(lambda rows: passage_tables.removal_count(rows, tenant)) or 0, tenant)

    def scrub(self, *, always: bool = False) -> None:
        if self.exists():
            self._open().scrub(always=always)

    def verify(self) -> None:
        """Raise `CorruptDatabase` unless every row can be read."""
        if self.exists():
            (database := self._open()).check_pages()
            database.read(lambda tables: [sum(1 for _ in tables.scan(table)) for table in TABLES])

    def destroy(self) -> None:
        Database.open(self._folder, TABLES).destroy()
        self._database = None

    def read(self, work: Callable[[PassageTables], T]) -> T | None:
        """Run `work` in a read transaction. Returns None if there is no index yet."""
        return self._run(work, write=False) if self.exists() else None

    def write(self, work: Callable[[PassageTables], T]) -> T:
        return self._run(work, write=True)

    def sharing(self) -> AbstractContextManager[None]:
        """The lock that lets only one thread, of all processes, sync with the shared store."""
        make_folder(self._folder / "sharing")
        return locked(self._folder / "sharing")

    def _open(self) -> Database:
        if self._database is None or not self.exists():
            self._database = Database.open(self._folder, TABLES)
        return self._database

    def _run(self, work: Callable[[PassageTables], T], *, write: bool, again: bool = False) -> T:
        database = self._open()
        try:
            return (database.write if write else database.read)(lambda tables: work(PassageTables(tables)))
        except CorruptDatabase as damage:
            if again or not database.writable:
                raise
            log.warning("The index of passages was damaged (%s), and starts afresh.", damage.cause)
            self.destroy()
            return self._run(work, write=write, again=True)
