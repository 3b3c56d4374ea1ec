"""The KV cache's budgets and files, and the database under it."""

import json
import os

import pytest
from safetensors import safe_open

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files, output_of, python
from qcfuse import QCFuse, StoreError
from qcfuse.cache.entry import StoredEntry
from qcfuse.store.database import Database
from qcfuse_demo import CORPUS


def ask(rag, passages):
    return rag.ask(QUESTION, passages=passages, max_tokens=3, top_logprobs=3)


def disk(store):
    return sum(path.stat().st_size for path in kv_files(store))


def test_the_least_recently_used_entry_goes_first_and_is_recomputed_when_needed(open_rag, store):
    first, second, third = (f"{A} {name}" for name in ("ferry", "harbour", "island"))
    expected = ask(open_rag(), [second])
    budget = int(2.5 * disk(store))
    rag = open_rag(disk_budget=budget)
    rag.precompute([first])
    ask(rag, [second])
    ask(rag, [first])
    rag.precompute([third])
    assert disk(store) <= budget
    assert counts(ask(rag, [first, third])) == (2, 0)
    again = ask(rag, [second])
    assert counts(again) == (0, 1)
    assert_same_distribution(again, expected)


@pytest.mark.parametrize("budget", [0, 50_000])
def test_a_request_larger_than_the_budget_still_answers(open_rag, store, tmp_path, budget):
    expected = ask(open_rag(store=tmp_path / "roomy"), [A, B, C])
    rag = open_rag(disk_budget=budget)
    for _ in range(2):
        assert_same_distribution(ask(rag, [A, B, C]), expected)
        assert disk(store) <= budget


def test_eviction_in_the_middle_of_a_request_does_not_disturb_it(rag, store, monkeypatch):
    expected, read = ask(rag, [A, B]), StoredEntry.read
    monkeypatch.setattr(StoredEntry, "read", lambda *arguments: (rag.forget([A, B]), read(*arguments)))
    assert_same_distribution(ask(rag, [A, B]), expected, tolerance=0)
    assert kv_files(store) == []


@pytest.mark.slow
def test_a_corpus_beyond_the_budget_is_indexed_once_and_says_so(open_rag, store, caplog):
    rag = open_rag(disk_budget="1MB")
    report = rag.add(CORPUS)
    assert 0 < report.encoded < report.chunks
    assert "disk budget" in caplog.text
    assert 700_000 < disk(store) <= 1_000_000
    assert rag.add(CORPUS).encoded == 0
    assert rag.ask("Who approves travel?", max_tokens=1).stats.chunk_misses > 0


def test_a_lower_budget_takes_effect_on_opening(open_rag, store):
    open_rag().precompute([A, B, C])
    budget = disk(store) - 1
    open_rag(disk_budget=budget)
    assert len(kv_files(store)) == 2


def test_anchor_memory_keeps_to_its_budget_and_starts_empty(open_rag):
    expected = ask(roomy := open_rag(), [A, B, C])
    budget = roomy._runtime.engine.chunks.cache.anchor_bytes // 2
    rag = open_rag(memory_budget=budget)
    cache = rag._runtime.engine.chunks.cache
    assert cache.anchor_bytes == 0
    assert_same_distribution(ask(rag, [A, B, C]), expected, tolerance=0)
    assert 0 < cache.anchor_bytes <= budget


def test_forget_undoes_precompute_for_one_tenant(rag, store):
    for options in ({}, {"method": "qcfuse-paper"}, {"tenant": "other"}):
        assert rag.precompute([A, B, A], **options) == 2
    assert rag.precompute([A, B]) == 0
    assert (rag.forget([A]), rag.forget([A])) == (2, 0)
    assert len(kv_files(store)) == 4
    assert counts(ask(rag, [A, B])) == (1, 1)


def test_a_full_disk_fails_precompute_but_not_an_answer(rag, store, monkeypatch, caplog):
    def full(path, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("qcfuse.store.kv_files._write", full)
    with pytest.raises(StoreError, match="No space left"):
        rag.precompute([A])
    assert counts(ask(rag, [A])) == (0, 1)
    assert "not kept" in caplog.text
    assert kv_files(store) == []


def test_entries_are_plain_safetensors(rag, store):
    tokens = ask(rag, [A]).stats.context_tokens
    with safe_open(kv_files(store)[0], "pt") as file:
        assert file.get_tensor("layers.003.keys").shape == (tokens, 2, 16)
        assert file.get_tensor("anchors.values").shape == (4, -(-tokens // 10), 2, 16)


def test_a_store_remembers_its_settings(open_rag, store):
    open_rag(kv_dtype="float16").precompute([A])
    with QCFuse(store=store, device="cpu") as rag:
        assert counts(ask(rag, [A])) == (1, 0)


def test_a_store_from_a_newer_version_is_refused_untouched(open_rag, store):
    store.mkdir()
    (store / "qcfuse-store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(StoreError, match=r"format 99.*Upgrade"):
        open_rag()
    assert [path.name for path in store.iterdir()] == ["qcfuse-store.json"]


GROW = """
import pathlib, sys
from qcfuse.store.database import Database
Database.open(pathlib.Path(sys.argv[1]), ["t"]).write(lambda t: t.put("t", b"big", bytes(40 << 20)))
"""


def test_the_database_follows_another_process_that_grows_it(tmp_path):
    database = Database.open(tmp_path, ["t"])
    database.write(lambda tables: tables.put("t", b"small", b"1"))
    output_of(python(GROW, tmp_path))
    assert len(database.read(lambda tables: tables.get("t", b"big"))) == 40 << 20
    assert Database.open(tmp_path, ["t"]) is database


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_database_reopens_after_a_fork(tmp_path):
    database = Database.open(tmp_path, ["t"])
    database.write(lambda tables: tables.put("t", b"parent", b"1"))
    if (child := os.fork()) == 0:
        try:
            database.write(lambda tables: tables.put("t", b"child", b"2"))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert database.read(lambda tables: dict(tables.scan("t"))) == {b"parent": b"1", b"child": b"2"}
