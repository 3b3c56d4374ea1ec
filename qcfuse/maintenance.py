"""Verifies, repairs and garbage-collects a store. It is safe while other processes use the store."""

import fcntl
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from safetensors import SafetensorError, safe_open

from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.catalogue_check import audit, repair_catalogue
from qcfuse.store.database import CorruptDatabase, Transaction
from qcfuse.store.folder import StoreFolder
from qcfuse.store.kv_files import CorruptEntry, EntryFiles, OpenFile, TensorFile, passage_id_of_entry
from qcfuse.store.kv_ledger import UNKNOWN_MODEL
from qcfuse.store.passage_index import PassageIndex
from qcfuse.store.removal import PassageRemover, scrub_cache
from qcfuse.utils.terminal import track

Embed = Callable[[str, Sequence[int]], None]
"""Embeds a tenant's chunks again, by their numbers."""


@dataclass(frozen=True)
class Problem:
    kind: str
    """One of "text", "catalogue", "vectors", "passages", "ledger" and "kv"."""
    detail: str
    repaired: bool


@dataclass
class VerifyReport:
    """What `verify` checked, and the problems that it found."""

    chunks: int = 0
    kv_entries: int = 0
    problems: list[Problem] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        return all(problem.repaired for problem in self.problems)


@dataclass(frozen=True)
class GarbageReport:
    kv_entries_removed: int
    bytes_freed: int


def verify(folder: StoreFolder, repair: bool, embed: Embed, progress: bool = False) -> VerifyReport:
    """Check every row and every KV file. Without `repair`, none of them is changed."""
    verdict = VerifyReport()
    try:
        _verify_catalogue(Catalogue(folder.catalogue), repair, embed, verdict)
    except CorruptDatabase as damage:
        remedy = "Restore the store from a copy, or delete it and index again."
        detail = f"The catalogue is damaged beyond repair ({damage.cause}). {remedy}"
        verdict.problems.append(Problem("catalogue", detail, False))
    try:
        PassageIndex(folder.passages).verify()
    except CorruptDatabase as damage:
        verdict.problems.append(
            Problem("passages", f"The index of passages is damaged ({damage.cause}).", repair)
        )
        if repair:
            PassageIndex(folder.passages).destroy()
    _verify_kv(EntryFiles(folder.kv), repair, progress, verdict)
    return verdict


def collect_garbage(folder: StoreFolder, passages: bool) -> GarbageReport:
    """Remove leftovers, other models' KV and learned passages; with `passages`, all KV of no document."""
    catalogue, files = Catalogue(folder.catalogue), EntryFiles(folder.kv)
    files.ledger.database.require_writable()
    before = _sizes(files)
    drafts = files.sweep_drafts(wait=True)
    files.recover().adopt_untracked()
    remover = PassageRemover(folder)
    catalogue.release(remover.release)
    passage_ids = (
        remover.index.passage_ids() if passages else {known.passage_id for known in remover.index.learned()}
    )
    if gone := passage_ids - catalogue.passage_ids():
        remover.finish(remover.begin(None), gone, documents=True)
    with files.exclude_writers():
        records = files.ledger.records()
        kept = catalogue.passage_ids() if passages else None
        files.ledger.remove(
            name
            for name, record in records.items()
            if not files.ledger.path(name).exists()
            or record.model not in (files.ledger.model, UNKNOWN_MODEL)
            or (kept is not None and passage_id_of_entry(name) not in kept)
        )
    files.ledger.reserve({}, folder.settings.disk_budget)
    scrub(folder, always=True)
    removed = before.keys() - set(files.names())
    return GarbageReport(len(removed), drafts + sum(before[name] for name in removed))


def scrub(folder: StoreFolder, *, always: bool = False) -> None:
    """Erase the bytes of all removed text from the store's files."""
    if not folder.exists() or not (catalogue := Catalogue(folder.catalogue)).database.writable:
        return
    if not catalogue.database.read(Transaction.is_clean) and any(
        t.chunks_removed for t in catalogue.tenants()
    ):
        # A calibration's trials quote the documents. They serve only to resume it.
        with suppress(OSError), (folder.calibration / "journal" / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder.calibration / "journal")
    catalogue.database.scrub(always=always)
    scrub_cache(folder, PassageIndex.writable(folder.passages), always=always)


def _sizes(files: EntryFiles) -> dict[str, int]:
    sizes = {}
    for name in files.names():
        with suppress(FileNotFoundError):
            sizes[name] = files.ledger.path(name).stat().st_size
    return sizes


def _verify_catalogue(catalogue: Catalogue, repair: bool, embed: Embed, verdict: VerifyReport) -> None:
    catalogue.database.check_pages()
    found = catalogue.database.read(audit)
    if found.fixes:
        if repair:
            found = catalogue.database.write(repair_catalogue)
        detail = f"Rows of the catalogue are damaged or disagree: {len(found.fixes)}."
        verdict.problems.append(Problem("catalogue", detail, repair))
    for name in found.incomplete:
        verdict.problems.append(Problem("text", f"{name} has lost text. Repair, then index it again.", False))
    for tenant, numbers in found.missing_vectors.items():
        if repair:
            embed(tenant, numbers)
        detail = f"Vectors of tenant {tenant!r} are damaged or missing: {len(numbers)}."
        verdict.problems.append(Problem("vectors", detail, repair))
    verdict.chunks = sum(totals.chunks for totals in catalogue.tenants())


def _verify_kv(files: EntryFiles, repair: bool, progress: bool, verdict: VerifyReport) -> None:
    recorded: list[str] = []
    try:
        files.ledger.database.check_pages()
        recorded = list(files.ledger.records())
        if strays := files.untracked():
            verdict.problems.append(
                Problem("ledger", f"KV files are not in the ledger: {len(strays)}.", repair)
            )
            if repair:
                files.adopt_untracked()
    except CorruptDatabase as damage:
        verdict.problems.append(Problem("ledger", f"The KV ledger is damaged ({damage.cause}).", repair))
        if repair:
            files.rebuild()

    damaged, expected = [], set(recorded)
    for name in track(sorted(expected.union(files.names())), "Checking KV", enabled=progress):
        try:
            TensorFile(name, OpenFile(files.ledger.path(name))).verify()
            with safe_open(files.ledger.path(name), "numpy"):  # The shapes and dtypes in the header.
                verdict.kv_entries += 1
        except (CorruptEntry, SafetensorError, OSError) as error:
            if not isinstance(error, FileNotFoundError):
                damaged.append((name, f"is damaged ({error})"))
            elif name in expected and _was_deleted(files, name):
                damaged.append((name, "has lost its file"))
    if repair and damaged:
        files.ledger.remove(name for name, _ in damaged)
    verdict.problems += [Problem("kv", f"KV entry {name} {fault}.", repair) for name, fault in damaged]


def _was_deleted(files: EntryFiles, name: str) -> bool:
    """Whether a missing file was deleted from outside, rather than never finished or just evicted."""
    record = files.ledger.record(name)
    missing = not files.ledger.path(name).exists()
    return bool(record and record.written and missing and files.ledger.record(name) == record)
