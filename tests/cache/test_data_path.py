"""From the disk to the model: what is read, what is copied, and what a request waits for."""

import json
import logging
import threading
from dataclasses import replace

import pytest
import torch

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse.cache import kv_cache, loader, transfer
from qcfuse.cache.entry import StoredEntry
from qcfuse.cache.kv_cache import choose_budgets
from qcfuse.config import Settings
from qcfuse.fusion import recompute
from qcfuse.store.kv_files import CorruptEntry, OpenFile, TensorFile
from qcfuse.utils.files import locked

ASK = {"passages": [A, B, C], "max_tokens": 2, "top_logprobs": 3}


def cache_of(rag):
    return rag._runtime.engine.chunks.cache


def test_threads_share_a_layers_files(rag, monkeypatch):
    expected = rag.ask(QUESTION, **ASK)
    monkeypatch.setattr(loader, "_MIN_BATCH_BYTES", 1)
    monkeypatch.setattr(OpenFile, "place", "disk")
    together, read = threading.Barrier(3, timeout=20), StoredEntry.read

    def meet(self, layer, into):
        if layer == 0:
            together.wait()
        read(self, layer, into)

    monkeypatch.setattr(StoredEntry, "read", meet)
    assert_same_distribution(rag.ask(QUESTION, **ASK), expected, tolerance=0)


def test_buffers_are_used_again_but_never_while_a_view_lives():
    pool = transfer.HostBuffers(torch.device("cpu"))
    view = torch.from_numpy(pool.take(1000))[10:]
    address = view.data_ptr() - 10
    assert (other := pool.take(1000)).ctypes.data != address
    del view
    assert pool.take(1100).ctypes.data == address
    assert len(pool.take(10**7)) == 10**7 > len(other)


def test_requests_take_no_new_buffers_once_there_are_enough(rag, monkeypatch):
    made, make = [], transfer.allocate_host_buffer
    monkeypatch.setattr(
        transfer, "allocate_host_buffer", lambda *arguments: made.append(1) or make(*arguments)
    )
    for _ in range(12):
        rag.ask(QUESTION, **ASK)
    assert 0 < len(made) <= 8


def test_kv_is_placed_from_where_a_memory_tier_holds_it(open_rag, monkeypatch):
    rag, placed, place = open_rag(cpu_budget="10MB"), set(), recompute.place
    for _ in range(2):
        rag.ask(QUESTION, **ASK)

    def noting(stored, *arguments):
        placed.update(keys.untyped_storage().data_ptr() for keys, _ in stored)
        place(stored, *arguments)

    monkeypatch.setattr(recompute, "place", noting)
    assert rag.ask(QUESTION, **ASK).stats.tier_hits == {"cpu": 3}
    held = [cache_of(rag).tiers.pin(path.stem) for path in kv_files(rag._runtime.folder.path)]
    assert placed == {entry.kv.keys.untyped_storage().data_ptr() for entry in held}


def test_anchors_are_read_only_as_deep_as_the_probe_goes(open_rag, store):
    open_rag().precompute([A])
    (path,) = kv_files(store)
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start + json.loads(data[8:start])["anchors.keys"]["data_offsets"][1] - 1] ^= 1  # In layer 3.
    path.write_bytes(data)
    with pytest.raises(CorruptEntry):
        TensorFile(path.stem, OpenFile(path)).verify()
    rag = open_rag()
    assert counts(rag.ask(QUESTION, passages=[A], method="qcfuse:critical_layers=3", max_tokens=1)) == (1, 0)


@pytest.mark.parametrize("after", [b"anchors.keys.la", b'anchors.keys.layers":"'])
def test_verifying_covers_the_checksums_by_layer(rag, store, after):
    rag.precompute([A])
    (path,) = kv_files(store)
    data = bytearray(path.read_bytes())
    data[data.index(after) + len(after)] = ord("z")
    path.write_bytes(data)
    with pytest.raises(CorruptEntry):
        TensorFile(path.stem, OpenFile(path)).verify()


def test_answers_do_not_wait_for_a_write_and_hit_what_is_not_yet_written(rag, store):
    with locked(store / "kv"):  # Writers wait for this lock.
        first = rag.stream(QUESTION, **ASK)
        second = rag.ask(QUESTION, on_miss="background", **ASK)
        assert (counts(second), kv_files(store)) == ((3, 0), [])
    list(first)
    assert (counts(first.answer), len(kv_files(store))) == ((0, 3), 3)


def test_kv_that_waits_for_a_stalled_disk_is_bounded(rag, store, monkeypatch, caplog):
    monkeypatch.setattr(kv_cache, "_MAX_UNWRITTEN_BYTES", 1)
    with locked(store / "kv"):
        streams = [rag.stream(QUESTION, passages=[passage], max_tokens=1) for passage in (A, B)]
    list(map(list, streams))
    assert (len(kv_files(store)), "not keeping up" in caplog.text) == (1, True)


def test_a_request_does_not_wait_for_a_promotion(open_rag, monkeypatch):
    rag, load = open_rag(cpu_budget="10MB"), StoredEntry.load
    begun, go = threading.Event(), threading.Event()
    monkeypatch.setattr(
        StoredEntry, "load", lambda *arguments: (begun.set(), go.wait(60), load(*arguments))[2]
    )
    rag.precompute([A, B, C])
    rag.ask(QUESTION, on_miss="background", **ASK)
    assert begun.wait(20)
    during = rag.ask(QUESTION, on_miss="background", **ASK).stats.tier_hits
    go.set()
    cache_of(rag).flush().result()
    assert (during, rag.ask(QUESTION, **ASK).stats.tier_hits) == ({"disk": 3}, {"cpu": 3})


@pytest.mark.parametrize(
    ("given", "free_device", "ranks", "expected"),
    [
        ({}, 0, 1, (0, 0, 1)),
        ({}, 40, 1, (10, 16, 1)),
        ({}, 4, 2, (1, 8, 0.4)),
        ({"disk_budget": 12}, 40, 1, (10, 12, 1)),
        ({"cpu_budget": 0, "device_budget": 3}, 40, 1, (3, 0, 1)),
        ({"cpu_budget": 2}, 0, 2, (0, 1, 0.5)),
    ],
)
def test_on_a_gpu_the_tiers_are_sized_from_what_is_free_unless_they_are_set(
    given, free_device, ranks, expected
):
    settings = replace(Settings(), **{name: size * 10**9 for name, size in given.items()})
    budgets = choose_budgets(settings, free_device * 10**9, 64 * 10**9, ranks)
    assert budgets[:3] == tuple(size * 10**9 for size in expected)
    assert ("set their budgets to auto" in budgets.description) == (given.get("cpu_budget") == 0)


def test_a_store_remembers_a_budget_until_it_is_set_to_auto_and_the_log_says_so(open_rag, cli, store, caplog):
    caplog.set_level(logging.INFO, "qcfuse")
    for given, shown, automatic in (
        ("5MB", "5.0 MB (as set)", 1),
        (None, "5.0 MB (as set)", 1),
        ("auto", "off (auto)", 2),
    ):
        open_rag(cpu_budget=given).close()
        assert f"CPU tier {shown}" in caplog.messages[-2]
        info = cli("store", "info", "--store", store, "--json")[1]
        assert [info["cpu_budget"], info["device_budget"]].count(None) == automatic


def test_bench_load_times_each_tier_and_leaves_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiers = cli("bench", "load", "--shape", "tiny", "--context-tokens", 900, "--repeats", 1, "--json")[1][
        "tiers"
    ]
    assert {name: tier["bytes"] for name, tier in tiers.items()} == dict.fromkeys(
        ("disk", "page-cache", "cpu"), 900 * 2 * 2 * 8 * 4
    )
    assert all(tier["host_ms"] > 0 < tier["raw_ms"] for tier in tiers.values())
    assert list(tmp_path.iterdir()) == []
