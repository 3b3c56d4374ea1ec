"""Faults that users of other KV caches have reported.

Rows that see later tokens, wrong rotations and offsets after a prefix hit are in test_fusion.py,
special tokens in test_prompt.py, and the README's commands in test_install.py.
"""

import random
import shutil
import signal

import pytest

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files, python
from qcfuse.cache.transfer import IODeadline
from qcfuse.engines.chunk_store import ChunkStore
from qcfuse.prompt.messages import as_source
from qcfuse.request import EncodeParams
from qcfuse.store.kv_ledger import Ledger
from qcfuse.utils.hashing import digest
from tiny import save_model


def ask(rag, passages=(A, B), **options):
    return rag.ask(QUESTION, passages=passages, max_tokens=6, top_logprobs=3, **options)


@pytest.mark.parametrize("kv_dtype", ["auto", "float16", "bfloat16"])
def test_repeats_and_full_hits_answer_and_a_miss_equals_its_repeat(open_rag, kv_dtype):
    rag = open_rag(kv_dtype=kv_dtype)
    answers = [ask(rag, passages) for passages in ([A, B], [A, B], [B, A], [A, A])]
    assert [counts(answer) for answer in answers] == [(0, 2), (2, 0), (2, 0), (2, 0)]
    assert_same_distribution(answers[0], answers[1], tolerance=0)
    assert_same_distribution(ask(rag, [A, A], ratio=1), ask(rag, [A, A], method="full"))


def test_reuse_goes_on_past_a_miss(rag):
    assert rag.precompute([A, B]) == 2
    assert [counts(ask(rag, [A, C, B])) for _ in range(2)] == [(2, 1), (3, 0)]


def test_the_prefix_is_computed_once_and_is_exact(rag):
    cold, warm = ask(rag, ratio=1), ask(rag, [B, C], ratio=1)
    assert cold.stats.cached_prefix_tokens == 0
    assert warm.stats.cached_prefix_tokens == warm.recomputed_positions[0] > 0
    assert_same_distribution(warm, ask(rag, [B, C], method="full"))
    assert ask(rag, tenant="other").stats.cached_prefix_tokens == 0


def test_another_system_prompt_keeps_the_chunks_valid(rag):
    ask(rag)
    answer = ask(rag, system="Reply in verse.", ratio=1)
    assert (counts(answer), answer.stats.cached_prefix_tokens) == ((2, 0), 0)
    assert_same_distribution(answer, ask(rag, system="Reply in verse.", method="full"))


def test_approximate_kv_is_never_served_as_exact(open_rag, tmp_path):
    cold = ask(open_rag(store=tmp_path / "cold"), method="full")
    rag = open_rag()
    assert ask(rag).top_logprobs != cold.top_logprobs
    assert_same_distribution(ask(rag, method="full"), cold, tolerance=0)


def test_entries_do_not_collide(open_rag, tmp_path):
    folder = save_model(tmp_path / "model")
    renamed = shutil.copytree(folder, tmp_path / "renamed")
    assert counts(ask(open_rag(folder))) == (0, 2)
    assert counts(ask(open_rag(folder, dtype="bfloat16"))) == (0, 2)
    assert counts(ask(open_rag(folder, kv_dtype="bfloat16"))) == (0, 2)
    assert counts(ask(open_rag(folder, kv_dtype="auto"), tenant="other")) == (0, 2)
    assert counts(ask(open_rag(folder), method="qcfuse-paper")) == (0, 2)
    assert counts(ask(open_rag(save_model(folder, seed=1)))) == (0, 2)
    assert counts(ask(open_rag(save_model(folder, rms_norm_eps=0.01)))) == (0, 2)
    assert counts(ask(open_rag(renamed))) == (2, 0)


def test_ranks_and_salts_do_not_collide(rag):
    chunks, chunk = rag._runtime.engine.chunks, rag._runtime.prompts.chunk(as_source(A, "A"), "t")

    def encoded(rank, tenant, salt):
        chunks.model.rank, chunks.model.ranks = rank, 2
        store = ChunkStore(chunks.model, chunks.cache, "weights", chunks.kv_spec.dtype)
        return store.precompute(
            [chunk], EncodeParams((), "high-norm", 0.1, digest(tenant, salt)), IODeadline()
        ).result()

    assert [encoded(0, "ab", "c"), encoded(1, "ab", "c"), encoded(0, "a", "bc")] == [1, 1, 1]
    assert encoded(0, "ab", "c") == 0


def test_a_restart_keeps_hits_and_accounting_near_the_quota(open_rag, store):
    with open_rag() as rag:
        rag.precompute([A, B])
    size = sum(path.stat().st_size for path in kv_files(store))
    with open_rag(disk_budget=size + 100) as rag:
        assert counts(ask(rag, [B, A])) == (2, 0)
    assert Ledger(store / "kv").usage() == (2, size)
    with open_rag() as rag:
        rag.precompute(["Short."])
        assert Ledger(store / "kv").usage()[1] == sum(p.stat().st_size for p in kv_files(store)) <= size + 100
        assert counts(ask(rag, [A])) == (1, 0), "B was used less recently, so it should have gone"


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "flipped in the length": lambda path: flip(path, 6),
    "flipped in the header": lambda path: flip(path, 9),
    "flipped in the middle": lambda path: flip(path, path.stat().st_size // 2),
    "flipped in the last layer": lambda path: flip(path, -1),
}


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_a_warning_and_a_repair(rag, store, caplog, damage, files):
    expected = ask(rag)
    for path in kv_files(store)[:files]:
        DAMAGE[damage](path)
    answer = ask(rag)
    assert counts(answer) == (2 - files, files)
    assert caplog.text.count("recomputing") == files
    assert_same_distribution(answer, expected)
    assert counts(ask(rag)) == (2, 0)
    assert Ledger(store / "kv").usage() == (2, sum(path.stat().st_size for path in kv_files(store)))


def test_no_flipped_byte_changes_an_answer(open_rag, store):
    rag, draw = open_rag(memory_budget=0), random.Random(0)
    expected = ask(rag, [A])
    (path,) = kv_files(store)
    for offset in [*draw.sample(range(1400), 40), *draw.sample(range(path.stat().st_size), 20)]:
        flip(path, offset)
        assert_same_distribution(ask(rag, [A]), expected, tolerance=0)


def test_another_entrys_file_is_not_accepted(rag, store):
    passages = ["The ferry.", "The harbour."]
    expected = ask(rag, passages)
    first, second = kv_files(store)
    assert first.stat().st_size == second.stat().st_size
    shutil.copy(first, second)
    answer = ask(rag, passages)
    assert counts(answer) == (1, 1)
    assert_same_distribution(answer, expected)


KILLED_WHILE_WRITING = """
import os, signal, sys
from qcfuse import QCFuse
from qcfuse.store import kv_files as files

def write_half(path, parts):
    data = b"".join(parts)
    with path.open("wb") as file:
        file.write(data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

rag = QCFuse(sys.argv[1], sys.argv[2], device="cpu", dtype="float32")
rag.precompute([sys.argv[3]])
files._write = write_half
rag.precompute([sys.argv[4]])
"""


@pytest.mark.slow
def test_a_kill_during_a_write_is_a_miss_a_warning_and_a_repair(open_rag, tiny, store, tmp_path, caplog):
    with python(KILLED_WHILE_WRITING, tiny(), store, A, B) as process:
        assert process.wait(120) == -signal.SIGKILL
    rag = open_rag()
    answer = ask(rag)
    assert counts(answer) == (1, 1)
    assert "recomputing" in caplog.text
    assert_same_distribution(answer, ask(open_rag(store=tmp_path / "clean")))
    assert counts(ask(rag)) == (2, 0)


@pytest.mark.parametrize("ratio", [0, 0.2, 0.6])
def test_reordered_chunks_cost_only_the_selected_rows_and_the_stats_say_so(rag, ratio):
    context = ask(rag, [A, B, C], method="full").recomputed_positions
    ask(rag, [A, B, C])
    rows = []
    layers = rag._runtime.engine.model.module.model.layers
    layers[0].mlp.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    stats = rag.ask(QUESTION, passages=[C, A, B], ratio=ratio, max_tokens=1).stats
    question, selected = stats.prompt_tokens - context[-1] - 1, round(ratio * len(context))
    assert rows == ([question] if ratio else []) + [selected + question]
    assert (stats.recomputed_tokens, stats.reused_tokens) == (selected, len(context) - selected)
    assert (stats.chunk_hits, stats.method_used, stats.fallback_reason) == (3, "qcfuse", None)
