"""Text that is removed, forgotten or expired is gone: from every answer, file, process and worker."""

import shutil
import stat
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from finding.test_finding import FIND, TEXTS, P, found, numbered, teach, third_order
from helpers import QUESTION, A, B, C, counts, kv_files, kv_files_of, output_of, python
from qcfuse import RequestError
from qcfuse.engines.sglang.client import SGLangEngine
from qcfuse.store import janitor, passage_tables
from qcfuse.store.database import Database
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passage_index import PassageIndex
from qcfuse.store.removal import PassageRemover
from servers import connected, eventually

SECRET = "The vault code of Perpetua Quillfeather is 7731, and she keeps it behind the barometer in her hall."
LONG_SECRET = " ".join(f"{SECRET} That was entry {number}." for number in range(40))


def holders(store, runtime, text):
    """The files that have any of the text, as it is or as token ids."""
    ids = np.array(runtime.prompts.text_tokens(text))
    needles = [text[at : at + 24].encode() for at in range(0, len(text) - 24, 12)]
    needles += [
        ids[at : at + 6].astype(kind).tobytes() for at in range(1, len(ids) - 7, 3) for kind in ("<i4", "<i8")
    ]
    files = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    return {str(path.relative_to(store)) for path, data in files.items() if any(n in data for n in needles)}


def learned_texts(store):
    return PassageIndex(store / "passages").learned()


@pytest.fixture
def quick_rounds(monkeypatch):
    monkeypatch.setattr(janitor, "ROUND_S", 0.05)


@pytest.mark.parametrize("secret", [SECRET, LONG_SECRET], ids=["short", "long"])
@pytest.mark.parametrize("how", ["remove", "store remove", "replace"])
def test_after_gc_no_byte_of_a_store_holds_a_deleted_document(rag, cli, docs, store, how, secret):
    (path := docs / "secret.txt").write_text(secret)
    rag.add(docs)
    runtime, text = rag._runtime, rag.search("vault code", top_k=1)[0]
    (vector,) = runtime.corpus.catalogue.known_vectors("default", [text]).values()
    rag.ask(numbered([text.text, *P[:2]]), **FIND)
    assert holders(store, runtime, SECRET) == {"catalogue/data.mdb", "passages/data.mdb"}
    if how == "replace":
        path.write_text("Nothing to see.")
        rag.add(docs)
    else:
        rag.remove(path) if how == "remove" else cli("store", "remove", path, "--store", store)
    assert cli("store", "gc", "--store", store)[0] == 0
    assert holders(store, runtime, SECRET) == set()
    assert vector[:64] not in (store / "catalogue" / "data.mdb").read_bytes()
    assert len(kv_files(store)) == len(rag.search("vault code", top_k=9)) == 3 + (how == "replace")
    assert cli("store", "verify", "--store", store)[0] == 0


@pytest.mark.parametrize("given", [SECRET, "Perpetua Quillfeather", "perpetua\nQUILLFEATHER", "7731"])
def test_after_gc_no_byte_of_a_store_holds_a_forgotten_passage(rag, cli, store, given):
    teach(rag, passages := [P[0], SECRET, P[1]])
    assert found(rag, numbered(third_order(passages)))
    assert holders(store, rag._runtime, SECRET) == {"passages/data.mdb"}
    assert (rag.forget([given], tenant="other"), rag.forget([given]), len(learned_texts(store))) == (0, 1, 2)
    rag._runtime.remover.index.scrub()
    assert (holders(store, rag._runtime, SECRET), len(kv_files(store))) == (set(), 2)
    assert found(rag, numbered([TEXTS[9], SECRET, TEXTS[8]])) == 0
    rag.close()
    assert len(learned_texts(store)) == 2, "one more sighting does not learn it again"


def test_removing_a_document_of_a_few_words_reaches_learned_text_that_holds_them(rag, cli, docs, store):
    teach(rag, [P[0], SECRET, P[1]])
    (path := docs / "code.txt").write_text("The vault code of Perpetua Quillfeather")
    rag.add(path)
    cli("store", "remove", path, "--store", store)
    assert len(learned_texts(store)) == 2


@pytest.mark.parametrize("how", ["store remove", "index"])
def test_a_command_that_removes_text_leaves_none_of_its_bytes(rag, cli, docs, store, how):
    (path := docs / "secret.txt").write_text(SECRET)
    rag.add(docs)
    path.write_text("Nothing to see.")
    assert cli(*how.split(), path, "--store", store)[0] == 0
    assert holders(store, rag._runtime, SECRET) == set()


@pytest.mark.parametrize("command", [["forget", "Quillfeather"], ["forget", "--all"], ["learned"]], ids=str)
def test_a_command_scrubs_learned_text_while_the_service_is_stopped(
    open_rag, cli, store, monkeypatch, command
):
    with open_rag() as rag:
        teach(rag, [P[0], SECRET, P[1]])
        runtime = rag._runtime
    assert holders(store, runtime, SECRET) == {"passages/data.mdb"}
    if command == ["learned"]:  # It removes what has expired.
        monkeypatch.setattr(PassageRemover, "now", lambda _: time.time() + 10**6)
    assert cli("store", *command, "--store", store)[0] == 0
    assert holders(store, runtime, SECRET) == set()


@pytest.mark.parametrize("steps", ["precompute add", "add precompute", "add"])
@pytest.mark.parametrize("by", ["forget", "store forget"])
def test_a_forgotten_text_is_found_for_as_long_as_a_document_has_it(rag, cli, store, tmp_path, steps, by):
    (path := tmp_path / "note.txt").write_text(SECRET)
    for step in steps.split():
        rag.add(path) if step == "add" else rag.precompute([SECRET])
    rag.forget([SECRET]) if by == "forget" else cli("store", "forget", SECRET, "--store", store)
    assert found(rag, numbered([SECRET]))
    rag.remove(path)
    assert (found(rag, numbered([P[0], SECRET])), kv_files(store)) == (0, [])


def test_removing_a_document_starts_its_tenants_era_for_a_process_with_no_catalogue(rag, cli, docs, store):
    rag.add(docs)
    worker = PassageRemover(StoreFolder(store))
    before = [worker.epoch(tenant) for tenant in ("default", "other")]
    cli("store", "remove", docs / "pets.md", "--store", store)
    assert (worker.epoch("default") != before[0], worker.epoch("other")) == (True, before[1])


def test_closing_a_store_that_was_deleted_does_not_bring_its_folder_back(rag, docs, store):
    rag.add(docs)
    shutil.rmtree(store)
    rag.close()
    assert not store.exists()


def test_a_service_scrubs_its_store_by_itself(serve, store, quick_rounds):
    own = serve()
    own.post("/v1/documents", documents=[{"id": "s", "text": SECRET}, {"id": "a", "text": A}])
    assert holders(store, own.service.runtime, SECRET)
    own.http.delete("/v1/documents/s").raise_for_status()
    eventually(lambda: not holders(store, own.service.runtime, SECRET))
    assert [source["text"] for source in own.chat().json()["qcfuse"]["sources"]] == [A]


@pytest.mark.parametrize("by", ["forget", "another process"])
def test_no_prefix_cache_serves_text_that_was_forgotten(serve, cli, store, by):
    own, messages = serve(), [{"role": "user", "content": f"{LONG_SECRET[:600]} {QUESTION}"}]

    def cached(tenant):
        reply = own.chat(tenant, messages=messages, context="none", cache_salt=store.parent.name)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 64

    assert [cached(tenant) for tenant in ("one", "two") * 2] == [False, False, True, True]
    if by == "forget":
        own.post("/v1/forget", documents=["Perpetua"])
    else:
        cli("store", "forget", "Perpetua", "--tenant", "one", "--store", store)
    assert [cached(tenant) for tenant in ("one", "two", "one")] == [False, True, True]


def test_an_idle_process_lets_go_of_what_another_has_forgotten(open_rag, quick_rounds):
    idle, other = open_rag(cpu_budget="10MB"), open_rag()
    engine = idle._runtime.engine
    for _ in range(2):
        idle.ask(QUESTION, passages=[SECRET], max_tokens=1)
    found(idle, numbered([SECRET, P[0]]))

    def held():
        traffic = idle._runtime.finder._traffic._tokens
        return [
            engine.prefixes.bytes,
            engine.chunks.cache.anchor_bytes,
            len(engine.chunks.cache.tiers.names()),
            traffic,
        ]

    eventually(lambda: all(held()))
    other.forget([SECRET])
    eventually(lambda: not any(held()))


def test_a_request_that_was_running_does_not_bring_the_kv_back(open_rag, store, monkeypatch):
    rag, other = open_rag(), open_rag()
    encode = rag._runtime.engine.chunks.encode
    monkeypatch.setattr(rag._runtime.engine.chunks, "encode", lambda *a: (other.forget([A]), encode(*a))[1])
    assert counts(rag.ask(QUESTION, passages=[A, B], max_tokens=1)) == (0, 2)
    assert kv_files(store) == kv_files_of(store, [B], "default") != []


@pytest.mark.slow
@pytest.mark.parametrize("most_logged", [100, 1])
def test_a_worker_that_missed_a_removal_drops_the_kv_before_it_serves(
    worker, tmp_path, monkeypatch, most_logged
):
    monkeypatch.setattr(passage_tables, "MAX_LOGGED", most_logged)
    tenant = uuid.uuid4().hex
    with connected(worker, tmp_path) as rag:
        rag.precompute([A, B, C], tenant=tenant)
        rag.forget(["So that the worker has a place in the log."], tenant=tenant)
        with monkeypatch.context() as down:  # As a router does, while it finds the worker unhealthy.
            down.setattr(SGLangEngine, "_workers", lambda _: [])
            down.setattr(SGLangEngine, "_tell_all", lambda *_: 0)
            rag.forget([A, C], tenant=tenant)
        assert len(kv_files_of(worker.store, [A, C], tenant)) == 2
        answer = rag.ask(QUESTION, passages=[B], tenant=tenant, max_tokens=1)
        assert counts(answer) == ((1, 0) if most_logged > 1 else (0, 1))
        assert kv_files_of(worker.store, [A, C], tenant) == []
        assert (worker.store / f"followed-{rag._runtime.remover.index.removed(None).log}").read_text() == "3"


@pytest.mark.slow
def test_a_service_on_remote_workers_removes_its_own_stores_kv_too(open_rag, worker, tmp_path):
    with open_rag(store=tmp_path / "client") as rag:
        rag.precompute([A])
    with connected(worker, tmp_path) as rag:
        assert (rag.forget([A]), kv_files(tmp_path / "client")) == (1, [])


def test_learned_text_expires_unless_it_is_used_and_after_a_restart(open_rag, store, monkeypatch):
    start, real = time.time(), time.time

    def at(hours):
        monkeypatch.setattr(time, "time", lambda: real() + 3600 * hours)

    with open_rag() as rag:
        rag.precompute([A])
        teach(rag)
        assert found(rag, numbered(third_order()))
        at(23)
        assert found(rag, f"Only this:\n{P[1]}\nWhat?")
        at(25)
        assert found(rag, f"And this:\n{P[2]}\nWhat?") == 0
    open_rag().close()
    assert [known.used > start + 22 * 3600 for known in learned_texts(store)] == [True]
    at(48)
    open_rag().close()
    assert (learned_texts(store), kv_files(store)) == ([], kv_files_of(store, [A], "default"))


def test_learned_text_expires_while_the_service_is_idle(open_rag, tiny, store, cli):
    with open_rag(learned_ttl="2s") as rag:
        teach(rag, [P[0], SECRET, P[1]])
        assert found(rag, numbered([SECRET, P[1], P[0]]))
        eventually(lambda: not holders(store, rag._runtime, SECRET) and not kv_files(store))
    assert cli("store", "info", "--store", store, "--json")[1]["learned_ttl"] == 2


def test_a_time_to_live_of_0_learns_nothing_and_a_wrong_one_is_refused(open_rag, store):
    with open_rag(learned_ttl=0) as rag:
        assert (teach(rag), found(rag, numbered(third_order()))) == ([0, 0], 0)
    for wrong in ("soon", -1, "3 weeks", True):
        with pytest.raises(RequestError, match="learned_ttl"):
            open_rag(learned_ttl=wrong)


def test_a_store_opens_again_after_the_longest_time_to_live(open_rag, store):
    open_rag(learned_ttl="999999d").close()
    assert StoreFolder(store).settings.learned_ttl == 1000 * 365 * 86400


def test_an_operator_lists_and_removes_what_was_learned(open_rag, cli, store):
    def listed(*more):
        return cli("store", "learned", "--store", store, "--json", *more)[1]["learned"]

    with open_rag() as rag:
        teach(rag, [*P[:3], SECRET])
        teach(rag, P[3:], tenant="other")
    assert sorted(own["text"] for own in listed()) == sorted([*P[:3], SECRET])
    assert SECRET in cli("store", "learned", "--store", store)[1]
    (first,) = (own["id"] for own in listed() if own["text"] == P[0])
    for given, removed in ([first], 1), (["Quillfeather"], 1), ([first], 0), (["--all"], 2):
        assert cli("store", "forget", *given, "--store", store, "--json")[1] == {"removed": removed}
    assert (listed(), len(listed("--tenant", "other"))) == ([], 2)
    assert cli("store", "forget", "--store", store)[0] == 2


def modes(store):
    return {stat.S_IMODE(path.stat().st_mode) for path in store.rglob("*")}


@pytest.mark.parametrize("beside", [None, [], ["notes.txt"]], ids=["new", "empty folder", "shared folder"])
def test_a_new_store_is_its_owners_alone(open_rag, docs, store, beside):
    if beside is not None:
        store.mkdir(0o755)
        for name in beside:
            (store / name).touch(0o600)
    open_rag().add(docs)
    assert (modes(store), stat.S_IMODE(store.stat().st_mode)) == ({0o600, 0o700}, 0o755 if beside else 0o700)


def test_a_store_that_was_shared_stays_so(open_rag, cli, docs, store):
    open_rag().add(docs)
    for path in (store, *store.rglob("*")):
        path.chmod(0o750 if path.is_dir() else 0o640)
    rag = open_rag(disk_budget="1GB")
    rag.precompute(TEXTS[:6])
    rag.remove(docs / "pets.md")
    cli("store", "gc", "--store", store)
    assert modes(store) == {0o640, 0o750}


WRITER = """
import pathlib, sys
from qcfuse.store.database import Database
database = Database.open(pathlib.Path(sys.argv[1]), ["t"])
for number in range(150):
    database.write(lambda t: t.put("t", f"{sys.argv[2]} {number}".encode(), bytes(3000)))
    assert database.read(lambda t: t.get("t", f"{sys.argv[2]} {number // 2}".encode()))
"""


def test_no_write_of_another_process_is_lost_while_the_file_is_replaced(tmp_path):
    database, scrubs = Database.open(tmp_path, ["t"]), 0
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(output_of, python(WRITER, tmp_path, name)) for name in "ab"]
        reader = pool.submit(lambda: [database.read(lambda t: t.count("t")) for _ in range(3000)])
        while not all(own.done() for own in writers):
            database.scrub(always=True)
            scrubs += 0 < database.read(lambda t: t.count("t")) < 300
            time.sleep(0.002)
    assert [own.result() for own in writers] == ["", ""]
    assert reader.result() == sorted(reader.result())
    assert (database.read(lambda t: t.count("t")), scrubs > 1) == (300, True)
