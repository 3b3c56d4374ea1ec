"""The life of a store: `remove`, `verify`, `gc`, moving it and changing its model."""

import json
import random
import shutil

import pytest

from helpers import QUESTION, A, counts, kv_files, output_of, python
from qcfuse import Passage, StoreError
from qcfuse.rag.catalogue import Catalogue, Document
from qcfuse.rag.corpus import Corpus
from qcfuse.store.kv_ledger import Ledger


@pytest.fixture
def indexed(open_rag, docs):
    """A closed store of three chunks. Gives a check that it still answers as it did."""

    def ask(**options):
        with open_rag(**options) as rag:
            return rag.ask(QUESTION, max_tokens=4)

    with open_rag() as rag:
        rag.add(docs)
    expected = ask()

    def answers_with(hits, misses, **options):
        answer = ask(**options)
        assert (answer.token_ids, counts(answer)) == (expected.token_ids, (hits, misses))
        assert [source.text for source in answer.sources] == [source.text for source in expected.sources]

    return answers_with


@pytest.fixture
def run(cli, store):
    return lambda *arguments: cli("store", *arguments, "--store", store)


def kinds(result):
    status, verdict, _ = result
    return status, sorted({problem["kind"] for problem in verdict["problems"]})


def flip(path, needle=None, offset=0):
    """Flips a bit in every copy of `needle`, since LMDB keeps old pages."""
    data = path.read_bytes()
    if needle is None:
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset:][1:])
    else:
        assert needle in data
        path.write_bytes(data.replace(needle, needle[:-1] + bytes([needle[-1] ^ 1])))


def test_remove_takes_paths_folders_and_ids_and_removes_their_kv(indexed, run, open_rag, docs, store):
    with open_rag() as rag:
        rag._runtime.corpus.put("default", [(Document("note 7", None, "1"), [Passage(A)])])
        rag.precompute([A])
    shutil.rmtree(docs / "fleet")
    status, _, errors = run("remove", "note 7", "nothing")
    assert (status, "no document at or under 'nothing'" in errors, len(kv_files(store))) == (2, True, 4)
    assert run("remove", "note 7", "--tenant", "other")[0] == 2
    assert run("remove", "note 7", docs / "fleet", docs / "pets.md", "--json")[:2] == (0, {"removed": 3})
    assert (len(kv_files(store)), (docs / "pets.md").exists(), run("verify")[0]) == (1, True, 0)
    assert [source.text[:7] for source in open_rag().ask(QUESTION, max_tokens=1).sources] == ["Refunds"]


@pytest.mark.parametrize("command", ["gc", "remove", "index"])
def test_a_removal_cut_short_before_its_kv_is_finished_later(indexed, cli, run, docs, store, command):
    Catalogue(store / "catalogue").update("default", remove=[str(docs / "pets.md")])
    assert (run("verify")[0], len(kv_files(store))) == (0, 3)
    arguments = {"gc": ["store", "gc"], "remove": ["store", "remove", docs / "pets.md"]}
    cli(*arguments.get(command, ["index", docs / "fleet"]), "--store", store)
    assert len(kv_files(store)) == 2


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_store_can_be_moved_or_copied(indexed, cli, store, tmp_path, how):
    other = how(store, tmp_path / "Zoë's copy")
    shutil.rmtree(store, ignore_errors=True)
    indexed(3, 0, store=other)
    assert cli("store", "verify", "--store", other)[:2] == (
        0,
        "The store is sound. Chunks: 3. KV entries: 3.\n",
    )


def test_changing_the_model_keeps_the_text_and_gc_then_frees_the_old_kv(
    indexed, run, open_rag, tiny, docs, store
):
    old = {path: path.stat().st_size for path in kv_files(store)}
    assert run("gc", "--json")[1] == {"kv_entries_removed": 0, "bytes_freed": 0}
    with open_rag(tiny("qwen3")) as rag:
        report = rag.add(docs)
    assert (report.unchanged, report.encoded) == (3, 3)
    assert run("gc", "--json")[1] == {"kv_entries_removed": 3, "bytes_freed": sum(old.values())}
    assert old.keys().isdisjoint(kv_files(store))
    shutil.rmtree(docs)
    indexed(0, 3)


def test_gc_removes_drafts_and_on_request_passages_of_no_document(indexed, run, open_rag, store):
    with open_rag() as rag:
        rag.precompute([A])
    (store / "kv" / "drafts" / "left").write_bytes(bytes(77))
    Ledger(store / "kv").reserve({"never written": 10}, 10**9)
    assert run("verify")[0] == 0
    assert run("gc", "--json")[1] == {"kv_entries_removed": 0, "bytes_freed": 77}
    assert run("gc", "--passages", "--json")[1]["kv_entries_removed"] == 1
    assert run("info", "--json")[1]["kv_entries"] == 3
    indexed(3, 0)


KV_DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "deleted": lambda path: path.unlink(),
    "flipped in a tensor": lambda path: flip(path, offset=-9),
    "flipped in a dtype": lambda path: flip(path, b'"F32'),
}


@pytest.mark.parametrize("damage", KV_DAMAGE)
def test_verify_finds_and_repairs_damaged_kv(indexed, run, store, damage):
    victim = kv_files(store)[0]
    KV_DAMAGE[damage](victim)
    status, output, _ = run("verify")
    assert (status, victim.stem in output, "--repair" in output) == (1, True, True)
    assert kinds(run("verify", "--repair", "--json")) == (0, ["kv"])
    assert kinds(run("verify", "--json")) == (0, [])
    indexed(2, 1)


FILE_DAMAGE = {
    "deleted": lambda path: shutil.rmtree(path.parent),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: 3 * 4096]),
    "flipped in its version": lambda path: flip(path, offset=21),
    "overwritten": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
}


@pytest.mark.parametrize("mender", ["verify", "ask"])
@pytest.mark.parametrize("damage", FILE_DAMAGE)
def test_a_damaged_ledger_is_rebuilt_from_the_files(indexed, run, store, caplog, damage, mender):
    usage = Ledger(store / "kv").usage()
    FILE_DAMAGE[damage](store / "kv" / "ledger" / "data.mdb")
    if mender == "verify":
        assert kinds(run("verify", "--json")) == (1, ["ledger"])
        assert kinds(run("verify", "--repair", "--json")) == (0, ["ledger"])
    indexed(3, 0)
    assert ("rebuilt from 3 files" in caplog.text) == (mender == "ask")
    assert Ledger(store / "kv").usage() == usage


@pytest.mark.parametrize("damage", FILE_DAMAGE)
def test_a_ruined_catalogue_is_a_clear_error_not_an_empty_store(indexed, cli, run, docs, store, damage):
    FILE_DAMAGE[damage](store / "catalogue" / "data.mdb")
    for arguments in (["ask", QUESTION], ["index", docs], ["store", "gc", "--passages"]):
        status, _, errors = cli(*arguments, "--store", store)
        assert (status, "is damaged" in errors or "lost its catalogue" in errors) == (2, True)
    status, output, _ = run("verify", "--repair")
    assert (status, "Restore the store from a copy" in output, len(kv_files(store))) == (1, True, 3)


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_damaged_retrieval_index_is_an_error_until_it_is_embedded_again(indexed, run, store, damage):
    database = Catalogue(store / "catalogue").database
    key, vector = database.read(lambda tables: next(tables.scan("vectors")))
    if damage == "missing":
        database.write(lambda tables: tables.delete("vectors", key))
    else:
        flip(store / "catalogue" / "data.mdb", vector[:41])
    with pytest.raises(StoreError, match="verify --repair"):
        indexed(3, 0)
    assert kinds(run("verify", "--json")) == (1, ["vectors"])
    assert kinds(run("verify", "--repair", "--json")) == (0, ["vectors"])
    indexed(3, 0)


def test_damaged_text_is_never_served_and_indexing_brings_it_back(indexed, cli, run, docs, store):
    flip(store / "catalogue" / "data.mdb", b"Dogs travel")
    with pytest.raises(StoreError, match="verify --repair"):
        indexed(3, 0)
    status, output, _ = run("verify", "--repair")
    assert (status, "pets.md has lost text" in output, run("verify")[0]) == (1, True, 0)
    assert cli("index", docs, "--store", store, "--json")[1]["changed"] == 1
    indexed(3, 0)


@pytest.mark.parametrize("table", ["documents", "chunks", "numbers", "uses"])
def test_a_lost_row_of_any_table_is_found_and_made_good(indexed, cli, run, docs, store, table):
    database = Catalogue(store / "catalogue").database
    database.write(lambda tables: tables.delete(table, next(tables.scan(table))[0]))
    assert run("verify")[0] == 1
    run("verify", "--repair")
    assert (run("verify")[0], cli("index", docs, "--store", store)[0]) == (0, 0)
    assert run("info", "--json")[1]["documents"] == 3
    indexed(3, 0)


def test_removing_a_document_removes_kv_that_the_ledger_has_lost(indexed, docs, store, open_rag):
    database = Ledger(store / "kv").database
    database.write(lambda tables: tables.delete("entries", kv_files(store)[0].stem.encode()))
    assert (open_rag().remove(docs), kv_files(store)) == (3, [])


@pytest.mark.parametrize("arguments", [["info"], ["verify", "--repair"], ["gc"], ["remove", "x"]])
def test_a_store_from_a_newer_version_is_left_untouched(run, store, arguments):
    store.mkdir()
    (store / "qcfuse-store.json").write_text(json.dumps({"format": 2}))
    status, _, errors = run(*arguments)
    assert (status, "Upgrade QCFuse" in errors, len(list(store.iterdir()))) == (2, True, 1)


WITHOUT_TORCH = """
import sys
from qcfuse.cli import app
for arguments in (["info"], ["verify", "--repair"], ["gc"], ["remove", sys.argv[2]]):
    app(["store", *arguments, "--store", sys.argv[1]], standalone_mode=False)
print("torch" in sys.modules)
"""


def test_looking_after_a_store_needs_no_torch(indexed, docs, store):
    assert output_of(python(WITHOUT_TORCH, store, docs)).endswith("Documents removed: 3.\nFalse\n")


def test_remove_counts_only_what_was_there(indexed, docs, store):
    corpus = Corpus(Catalogue(store / "catalogue"))
    assert corpus.remove("default", ["nothing", *[str(docs / "pets.md")] * 2]) == 1
