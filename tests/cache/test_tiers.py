"""KV in CPU and device memory, and in 8 bits. Without a GPU, the device tier is more CPU memory."""

import random

import pytest
import torch

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse.cache.entry import StoredEntry
from qcfuse.cache.transfer import IODeadline, Uploader
from qcfuse.engines.chunk_store import PinnedEntries
from qcfuse.fusion.registry import resolve_method
from qcfuse.prompt.messages import as_source
from qcfuse.query import Query
from qcfuse.utils.trace import Trace
from qcfuse_kernels.quantise import INT4, pack, unpack

SAME_SIZE = [f"{A} {name}" for name in ("ferry", "harbour", "island")]


def ask(rag, passages, **options):
    return rag.ask(QUESTION, passages=passages, max_tokens=2, top_logprobs=3, **options)


def tiers_of(rag, *passages):
    return [next(iter(ask(rag, [passage]).stats.tier_hits), None) for passage in passages]


def disk(store):
    return sum(path.stat().st_size for path in kv_files(store))


@pytest.fixture
def one_entry(open_rag, tmp_path):
    """A budget that holds one of SAME_SIZE, and not two."""
    open_rag(store=tmp_path / "measure").precompute(SAME_SIZE[:1])
    return int(1.5 * disk(tmp_path / "measure"))


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
@pytest.mark.parametrize("method", ["qcfuse", "cacheblend"])
@pytest.mark.parametrize("uploads", [False, True], ids=["in place", "as for a GPU"])
def test_hot_chunks_move_up_and_every_tier_gives_the_same_answer(
    open_rag, monkeypatch, kv_dtype, method, uploads
):
    rag = open_rag(cpu_budget="10MB", device_budget="10MB", kv_dtype=kv_dtype)
    if uploads:
        rag._runtime.engine.chunks.cache.uploader = Uploader(torch.device("cpu"))
    rag.precompute([A, B, C], method=method)
    for passages in ([B], [B, C]):
        ask(rag, passages, method=method)
    expected = ask(open_rag(cpu_budget=0, device_budget=0), [A, B, C], method=method)
    assert expected.stats.tier_hits == {"disk": 3}
    for hits in ({"disk": 1, "device": 1, "cpu": 1}, {"cpu": 1, "device": 2}, {"device": 3}):
        answer = ask(rag, [A, B, C], method=method)
        assert answer.stats.tier_hits == hits
        assert_same_distribution(answer, expected, tolerance=0)
        monkeypatch.setattr(StoredEntry, "read", None)  # From here on, nothing may come from the disk.


def test_an_evicted_chunk_moves_down_and_in_the_end_is_recomputed(open_rag, one_entry):
    rag = open_rag(device_budget=one_entry, cpu_budget=one_entry, disk_budget=one_entry)
    first, second, third = SAME_SIZE
    assert tiers_of(rag, *[first] * 4) == [None, "disk", "cpu", "device"]
    assert tiers_of(rag, *[second] * 3, first) == [None, "disk", "cpu", "cpu"]
    assert tiers_of(rag, third, third, first, second) == [None, "disk", "device", None]


@pytest.mark.parametrize("tier", ["disk", "cpu", "device"])
def test_an_entry_in_use_is_not_evicted(open_rag, one_entry, tier):
    rag = open_rag(**{f"{tier}_budget": one_entry})
    runtime, (first, second, _) = rag._runtime, SAME_SIZE
    assert tiers_of(rag, first, first, first)[-1] == tier
    prompt = runtime.prompts.build(
        [{"role": "user", "content": "?"}], [runtime.prompts.chunk(as_source(first, ""), "default")], {}
    )
    pinned_entries = PinnedEntries.take(
        runtime.engine.chunks,
        prompt,
        runtime.encode_params(resolve_method("qcfuse"), "default", ""),
        IODeadline(),
    )
    assert tier not in tiers_of(rag, second, second, second)
    assert tiers_of(rag, first) == [tier]
    del pinned_entries
    assert tiers_of(rag, second, second)[-1] == tier


def test_forgetting_reaches_memory_even_when_the_file_has_gone(open_rag, store):
    rag = open_rag(cpu_budget="10MB")
    assert tiers_of(rag, A, A, A)[-1] == "cpu"
    kv_files(store)[0].unlink()
    assert (rag.forget([A]), rag._runtime.engine.chunks.cache.tiers.usage()) == (1, {"cpu": 0})
    assert tiers_of(rag, A) == [None]


def test_damage_does_not_move_up(open_rag, store, caplog):
    rag = open_rag(cpu_budget="10MB")
    expected = ask(rag, [A])
    stream = rag.stream(QUESTION, passages=[A], max_tokens=2)
    (path,) = kv_files(store)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    list(stream)
    answer = ask(rag, [A])
    assert (counts(answer), "damaged" in caplog.text) == ((0, 1), True)
    assert_same_distribution(answer, expected, tolerance=0)


@pytest.mark.slow
def test_budgets_hold_under_a_random_workload_and_across_restarts(open_rag, store, tmp_path):
    draw = random.Random(0)
    passages = [f"{number} " + A[: draw.randrange(20, 90)] * draw.randint(1, 3) for number in range(12)]
    budgets = {"disk": 400_000, "cpu": 200_000, "device": 120_000, "memory": 8_000, "prefix": 150_000}
    reference, served = open_rag(store=tmp_path / "roomy"), set()
    open_rag(**{f"{name}_budget": size for name, size in budgets.items()}).close()
    for _ in range(3):
        with open_rag() as rag:
            engine = rag._runtime.engine
            for step in range(30):
                chosen = draw.choices(
                    passages, weights=[1 / rank for rank in range(1, 13)], k=draw.randint(1, 3)
                )
                system = f"{draw.randrange(5)} {C}"
                if draw.random() < 0.15:
                    change = draw.choice(["forget", "precompute"])
                    for own in (rag, reference):
                        getattr(own, change)(chosen)
                else:
                    answer = ask(rag, chosen, system=system)
                    served.update(answer.stats.tier_hits)
                    if step % 5 == 0:
                        assert_same_distribution(answer, ask(reference, chosen, system=system))
                cache = engine.chunks.cache
                used = {"disk": disk(store), "memory": cache.anchor_bytes, "prefix": engine.prefixes.bytes}
                assert {
                    name: size for name, size in (used | cache.tiers.usage()).items() if size > budgets[name]
                } == {}
    assert served == {"disk", "cpu", "device"}


@pytest.mark.parametrize("head_size", [16, 64, 80, 128, 100])
@pytest.mark.parametrize("scale", [0, 0.01, 1, 3000])
def test_int8_is_within_half_a_step_and_an_outlier_coarsens_only_its_group(head_size, scale):
    half = scale * torch.rand(3, 5, 2, head_size, generator=torch.Generator().manual_seed(0))
    half[..., -1] *= -100
    error = (unpack(pack(half, torch.int8), head_size) - half).abs()
    assert error.max() <= 0.55 * 100 * scale / 127
    assert head_size == 16 or error[..., 0].max() <= 0.55 * scale / 127


@pytest.mark.parametrize("head_size", [16, 64, 80, 128, 100])
@pytest.mark.parametrize("scale", [0, 0.01, 3000])
def test_int4_spends_no_bit_on_what_a_channel_always_has(head_size, scale):
    torch.manual_seed(0)
    quant_scales = torch.stack([100 * torch.randn(1, 2, head_size), torch.rand(1, 2, head_size) + 0.5])
    half = quant_scales[0] + quant_scales[1] * scale * torch.randn(200, 2, head_size)
    error = (unpack(pack(half, INT4, quant_scales), head_size, quant_scales) - half) / quant_scales[1]
    assert error.square().mean().sqrt() <= 0.09 * scale + 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4", "deepseek", "granite-h"])
def test_int4_takes_under_a_third_and_another_process_reads_it_alike(open_rag, tiny, family, store, tmp_path):
    passages, wide = [A * 9, B * 9], open_rag(tiny(family), store=tmp_path / "wide", kv_dtype="float16")
    with open_rag(tiny(family), kv_dtype="int4") as rag:
        cold = ask(rag, passages, ratio=0.3)
    warm = ask(rag := open_rag(tiny(family)), passages, ratio=0.3)
    assert counts(warm) == (2, 0)
    assert_same_distribution(cold, warm, tolerance=0)
    assert_same_distribution(ask(rag, passages, ratio=1), ask(rag, passages, method="full"))
    seen = []
    for own in (wide, rag):
        watch = Trace(observe=lambda scored: seen.append(torch.stack(scored.context.kv(1))))
        own._runtime.generate(Query.of(QUESTION, passages=passages, max_tokens=1), watch).finish()
    assert 0.01 < (seen[1] - seen[0]).norm() / seen[0].norm() < 0.1
    # A hybrid's summaries are not quantised, and the tiny latent's heads have groups of only 8.
    assert disk(store) <= {"granite-h": 0.4, "deepseek": 0.33}.get(family, 0.32) * disk(tmp_path / "wide")


def test_int8_takes_about_half_and_serves_every_family(open_rag, family_folder, store, tmp_path):
    passages = [A * 9, B * 9]
    wide = ask(open_rag(family_folder, store=tmp_path / "wide", kv_dtype="float16"), passages, ratio=0)
    rag = open_rag(family_folder, kv_dtype="int8")
    ask(rag, [C], method="full")  # With the prefix cached, both requests multiply the same rows.
    cold, warm = (ask(rag, passages, ratio=0) for _ in range(2))
    assert disk(store) <= 0.55 * disk(tmp_path / "wide")
    assert_same_distribution(cold, warm, tolerance=0)
    assert warm.top_logprobs[0][wide.token_ids[0]] == pytest.approx(
        wide.top_logprobs[0][wide.token_ids[0]], abs=0.2
    )
    assert_same_distribution(ask(rag, passages, ratio=1), ask(rag, passages, method="full"))
