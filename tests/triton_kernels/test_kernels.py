import json
import platform
import random
from itertools import product

import pytest
import torch

from helpers import output_of, python
from qcfuse_kernels import Pairing, Placement, RowLayout, Shift, cpu, force_backend, place, sparse_attention
from qcfuse_kernels.cpu import cpu_attention, cpu_place
from qcfuse_kernels.native import library, native_attention, native_place, native_supports
from qcfuse_kernels.quantise import INT4, pack, unpack

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
CUDA = torch.cuda.is_available()


def triton_attention(*arguments):
    pytest.importorskip("triton")
    from qcfuse_kernels.triton_attention import triton_attention

    return triton_attention(*arguments)


def triton_place(stored, pool, placement, shift=None, quant_scales=None):
    pytest.importorskip("triton")
    with force_backend(triton=True):
        layers = shift and shift.layers(None), None if quant_scales is None else quant_scales[None]
        place([[half[None] for half in stored]], [pool], [placement], *layers)


def compiled(kernel, pool_of):
    def run(*arguments):
        if not native_supports(keys := pool_of(arguments)):
            assert keys.dtype != torch.float32
            pytest.skip("PyTorch's operations serve this type here")
        return kernel(*arguments)

    return run


compiled_attention = compiled(native_attention, lambda arguments: arguments[1])
PLACE = {
    cpu_attention: cpu_place,
    compiled_attention: compiled(native_place, lambda arguments: arguments[1][0]),
    triton_attention: triton_place,
}


@pytest.fixture(
    params=[
        pytest.param((cpu_attention, "cpu"), id="cpu"),
        pytest.param((compiled_attention, "cpu"), id="compiled"),
        pytest.param(
            (triton_attention, "cpu"), id="interpreter", marks=pytest.mark.skipif(CUDA, reason="GPU")
        ),
        pytest.param((triton_attention, "cuda"), id="cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    return request.param


def random_case(seed, head_size, group, dtype, device):
    """Ragged requests whose slots are shuffled through a pool. Every slot that no row sees holds NaN."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads = draw.choice([1, 2])
    lengths = [draw.choice([1, 63, 64, 65, 130, 257]) for _ in range(draw.randint(1, 3))]
    positions = [torch.randperm(n)[: draw.randint(1, min(n, 90))].sort().values for n in lengths]
    slots = list(torch.randperm(sum(lengths) + 9)[: sum(lengths)].split(lengths))
    keys, values = torch.full((2, sum(lengths) + 9, kv_heads, head_size), torch.nan)
    for rows, table in zip(positions, slots, strict=True):
        seen = table[: rows[-1] + 1]
        keys[seen], values[seen] = torch.randn(2, len(seen), kv_heads, head_size)
    # Heads first in memory, as Transformers hands them over.
    queries = 2 * torch.randn(kv_heads * group, sum(map(len, positions)), head_size).transpose(0, 1)
    tensors = [tensor.to(device, dtype) for tensor in (queries, keys, values)]
    return *tensors, positions, [table.to(device) for table in slots]


def reference(queries, keys, values, positions, slots, scale, window=0, cap=None, sinks=None):
    group = queries.shape[1] // keys.shape[1]
    seen = [
        table[: position + 1][-window:]
        for rows, table in zip(positions, slots, strict=True)
        for position in rows
    ]
    rows = []
    for query, own in zip(queries.double(), seen, strict=True):
        key, value = (half[own].double().repeat_interleave(group, dim=1) for half in (keys, values))
        scores = torch.einsum("hd,thd->ht", query, key) * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(-1)[
            :, : len(key)
        ]
        rows.append(torch.einsum("ht,thd->hd", weights, value))
    return torch.stack(rows)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("head_size", "group"), [(64, 1), (64, 3), (128, 4), (128, 7), (80, 2), (8, 2)])
def test_matches_float64(backend, dtype, head_size, group):
    attention, device = backend
    seed = head_size + 1000 * group + 10000 * list(TOLERANCE).index(dtype)
    *tensors, positions, slots = random_case(seed, head_size, group, dtype, device)
    result = attention(*tensors, RowLayout(positions, slots), head_size**-0.5)
    expected = reference(*tensors, positions, slots, head_size**-0.5)
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(
    ("window", "dtype"),
    [
        (1, torch.float32),
        (17, torch.float16),
        (64, torch.float32),
        (100, torch.bfloat16),
        (999, torch.float32),
    ],
    ids=str,
)
def test_a_sliding_window_matches_float64(backend, window, dtype):
    attention, device = backend
    for seed in (4, 5):
        *tensors, positions, slots = random_case(seed, 32, 2, dtype, device)
        assert max(int(rows[-1]) for rows in positions) > 100
        result = attention(*tensors, RowLayout(positions, slots), 0.2, window)
        expected = reference(*tensors, positions, slots, 0.2, window)
        torch.testing.assert_close(result.double(), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(
    ("dtype", "head_size", "window", "cap", "has_sinks"),
    [
        (torch.float32, 32, 0, 2.0, False),
        (torch.float32, 32, 17, None, True),
        (torch.float16, 192, 0, 50.0, True),
        (torch.bfloat16, 512, 100, 3.0, True),
    ],
    ids=str,
)
def test_a_soft_cap_and_sinks_match_float64(backend, dtype, head_size, window, cap, has_sinks):
    attention, device = backend
    *tensors, positions, slots = random_case(4, head_size, 2, dtype, device)
    sinks = 3 * torch.randn(tensors[0].shape[1], device=device) + 2 if has_sinks else None
    result = attention(*tensors, RowLayout(positions, slots), head_size**-0.5, window, cap, sinks)
    expected = reference(*tensors, positions, slots, head_size**-0.5, window, cap, sinks)
    torch.testing.assert_close(result.double(), expected, atol=TOLERANCE[dtype], rtol=0)


def test_keys_before_a_blocks_window_are_never_read(backend):
    attention, device = backend
    queries, (keys, values) = (
        torch.randn(130, 2, 64, device=device),
        torch.randn(2, 900, 1, 64, device=device),
    )
    positions = torch.cat([torch.arange(128), torch.tensor([850, 899])])
    values[128:801] = torch.nan
    layout = RowLayout([positions], [torch.arange(900, device=device)])
    assert attention(queries, keys, values, layout, 0.1, 50).isfinite().all()
    assert attention(queries, keys, values, layout, 0.1, 51)[128].isnan().all()


def test_a_request_may_have_no_rows(backend):
    attention, device = backend
    *tensors, positions, slots = random_case(1, 64, 2, torch.float32, device)
    expected = attention(*tensors, RowLayout(positions, slots), 0.1)
    layout = RowLayout([positions[0][:0], *positions], [slots[0], *slots])
    assert torch.equal(attention(*tensors, layout, 0.1), expected)


def test_keys_past_a_blocks_last_position_are_never_read(backend):
    # Masking alone would fail here, because a weight of zero times NaN is NaN.
    attention, device = backend
    queries, (keys, values) = torch.randn(65, 2, 64, device=device), torch.randn(2, 300, 1, 64, device=device)
    positions = torch.cat([torch.arange(0, 128, 2), torch.tensor([299])])
    values[127:] = torch.nan
    result = attention(queries, keys, values, RowLayout([positions], [torch.arange(300, device=device)]), 0.1)
    assert result[:64].isfinite().all()
    assert result[64].isnan().all()


def test_the_cpu_path_allocates_for_one_block_and_no_head_axis():
    rows, keys, heads = 1024, 2048, 8
    layout = RowLayout([torch.arange(0, keys, 2)], [torch.arange(keys)])
    arguments = torch.randn(rows, heads, 8), *torch.randn(2, keys, 2, 8), layout, 0.1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        cpu_attention(*arguments)
    assert 0 < max(event.self_cpu_memory_usage for event in run.events()) < cpu.BLOCK_ROWS * keys * heads * 4


def test_the_compiled_kernels_refuse_a_slot_outside_the_pool():
    queries, pool, slots = torch.randn(2, 2, 8), torch.zeros(2, 4, 1, 8), torch.tensor([0, 4])
    with pytest.raises(IndexError, match="not in the pool"):
        native_attention(queries, *pool, RowLayout([torch.arange(2)], [slots]), 0.1)
    with pytest.raises(IndexError, match="not in the pool"):
        native_place(torch.ones(2, 2, 1, 8), pool, Placement(slots, *torch.ones(2, 2, 1, 4)))
    assert not pool.any()


@pytest.fixture
def build_with(monkeypatch):
    def build(command):
        monkeypatch.setenv("CXX", command)
        library.cache_clear()

    yield build
    library.cache_clear()


def test_with_the_kernels_turned_off_nothing_is_compiled(build_with, monkeypatch, caplog):
    monkeypatch.setenv("QCFUSE_CPU_KERNELS", "off")
    build_with("no-such-compiler")
    *tensors, positions, slots = random_case(1, 64, 2, torch.float32, "cpu")
    result = sparse_attention(*tensors, RowLayout(positions, slots), 0.1)
    torch.testing.assert_close(result.double(), reference(*tensors, positions, slots, 0.1), atol=2e-5, rtol=0)
    assert (library(), caplog.messages) == (None, [])


@pytest.mark.parametrize("command", ["no-such-compiler", "g++ --no-such-flag"])
def test_with_no_compiler_pytorch_serves_after_one_warning(build_with, caplog, command):
    build_with(command)
    *tensors, positions, slots = random_case(1, 64, 2, torch.float32, "cpu")
    for _ in range(2):
        result = sparse_attention(*tensors, RowLayout(positions, slots), 0.1)
    torch.testing.assert_close(result.double(), reference(*tensors, positions, slots, 0.1), atol=2e-5, rtol=0)
    (warning,) = caplog.messages
    assert "could not be built" in warning and "no-such" in warning


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these flags are for x86")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_the_kernels_for_narrower_vectors_match_float64(build_with, flag):
    build_with(f"g++ {flag}")
    assert library().width() == 16 and not library().has_bfloat()
    backend = compiled_attention, "cpu"
    test_matches_float64(backend, torch.float32, 128, 7)
    test_a_soft_cap_and_sinks_match_float64(backend, torch.float32, 32, 17, 2.0, True)
    test_placing_shifts_before_it_turns(backend, torch.int8, torch.float32, 80)


@pytest.mark.parametrize(("positions", "message"), [([3, 1], "ascend"), ([1, 4], "beyond")])
def test_a_bad_layout_is_refused(positions, message):
    with pytest.raises(ValueError, match=message):
        RowLayout([torch.tensor(positions)], [torch.arange(4)])


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("dtype", "head_size", "shuffled"),
    [
        (torch.float32, 64, False),
        (torch.float32, 80, True),
        (torch.float16, 128, False),
        (torch.bfloat16, 8, True),
    ],
)
def test_placing_converts_turns_and_scatters(backend, stored_dtype, dtype, head_size, shuffled):
    attention, device = backend
    place = PLACE[attention]
    torch.manual_seed(0)
    stored = pack(torch.randn(2, 70, 3, head_size), stored_dtype)
    angles, slots = (
        9 * torch.rand(70, 1, head_size // 2),
        torch.randperm(90)[:70] if shuffled else torch.arange(5, 75),
    )
    pool = torch.full((2, 3, 90, head_size), 7.0, dtype=dtype, device=device).transpose(1, 2)
    expected = pool.double().cpu()
    placement = Placement(*(part.to(device) for part in (slots, angles.cos(), angles.sin())))
    place(stored.to(device).unbind(), pool.unbind(), placement)

    keys, expected[1, slots] = unpack(stored, head_size).double()
    turned = torch.complex(*keys.chunk(2, -1)) * torch.exp(1j * angles.double())
    expected[0, slots] = torch.cat([turned.real, turned.imag], -1)
    # Within one step of the type, since the interpreter rounds bfloat16 towards zero.
    torch.testing.assert_close(pool.double().cpu(), expected, atol=2e-5, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("stored_dtype", [torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("dtype", "head_size"), [(torch.float32, 80), (torch.bfloat16, 128), (torch.float16, 8)]
)
def test_placing_shifts_before_it_turns(backend, stored_dtype, dtype, head_size):
    attention, device = backend
    place = PLACE[attention]
    torch.manual_seed(0)
    stored, angles = (
        pack(torch.randn(2, 70, 3, head_size), stored_dtype),
        9 * torch.rand(70, 1, head_size // 2),
    )
    features, maps = torch.rand(70, 55).to(dtype), (torch.randn(2, 55, 3, head_size) / 8).to(dtype)
    pool = torch.full((2, 70, 3, head_size), torch.nan, dtype=dtype, device=device)
    placement = Placement(*(part.to(device) for part in (torch.arange(70), angles.cos(), angles.sin())))
    place(stored.to(device).unbind(), pool.unbind(), placement, Shift(features.to(device), *maps.to(device)))

    expected = unpack(stored, head_size) + torch.einsum("tf,kfhd->kthd", features.double(), maps.double())
    turned = torch.complex(*expected[0].chunk(2, -1)) * torch.exp(1j * angles.double())
    expected[0] = torch.cat([turned.real, turned.imag], -1)
    torch.testing.assert_close(pool.double().cpu(), expected, atol=2 * TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.int8, INT4], ids=str)
@pytest.mark.parametrize(
    ("firsts", "seconds", "pairing", "heads"),
    [
        (range(10), range(10, 20), Pairing(), 1),
        (range(0, 48, 2), range(1, 48, 2), Pairing(interleaved=True), 1),
        (range(0, 16, 2), range(1, 16, 2), Pairing(interleaved=True), 1),
        (range(32, 40), range(40, 48), Pairing(32), 1),
        (range(32, 48, 2), range(33, 48, 2), Pairing(32, interleaved=True), 1),
        (range(24), range(24, 48), Pairing(), 3),
    ],
)
def test_placing_turns_only_the_pairs_that_the_model_turns(
    backend, stored_dtype, firsts, seconds, pairing, heads
):
    attention, device = backend
    place = PLACE[attention]
    torch.manual_seed(0)
    quant_scales = torch.rand(2, 2, 1, 3, 48, device=device) + 0.5 if stored_dtype == INT4 else None
    stored = pack(torch.randn(2, 40, 3, 48, device=device), stored_dtype, quant_scales)
    angles = 9 * torch.rand(40, heads, len(firsts))
    features, maps = torch.rand(40, 55), torch.randn(2, 55, 3, 48) / 8
    pool = torch.full((2, 40, 3, 48), torch.nan, device=device)
    placement = Placement(
        *(part.to(device) for part in (torch.arange(40), angles.cos(), angles.sin())), pairing
    )
    place(
        stored.unbind(), pool.unbind(), placement, Shift(features.to(device), *maps.to(device)), quant_scales
    )

    expected = unpack(stored, 48, quant_scales).cpu() + torch.einsum("tf,kfhd->kthd", features, maps)
    turned = torch.complex(expected[0][..., firsts], expected[0][..., seconds]) * torch.exp(1j * angles)
    expected[0][..., firsts], expected[0][..., seconds] = turned.real, turned.imag
    torch.testing.assert_close(pool.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.int8, INT4], ids=str)
@pytest.mark.parametrize("head_size", [6, 48])
def test_many_pieces_and_layers_are_placed_as_each_would_be_alone(backend, stored_dtype, head_size):
    attention, device = backend
    torch.manual_seed(0)
    quant_scales = torch.rand(3, 2, 2, 1, 3, head_size, device=device) + 0.5 if stored_dtype == INT4 else None
    entries = [
        pack(torch.randn(3, 2, n, 3, head_size, device=device), stored_dtype, quant_scales)
        for n in (70, 5, 33)
    ]
    pieces = [
        own[:, :, rows].unbind(1)
        for own, rows in zip(entries, (slice(3, 68), slice(1), slice(33)), strict=True)
    ]
    slots, angles = (
        torch.randperm(120, device=device)[:99],
        9 * torch.rand(2, 99, 1, head_size // 2, device=device),
    )
    placements = [Placement(slots, angles[kind].cos(), angles[kind].sin()) for kind in (1, 0, 1)]
    shift = Shift(torch.rand(99, 55, device=device), *torch.randn(2, 3, 55, 3, head_size, device=device) / 8)
    pools, expected = (
        [torch.full((2, 120, 3, head_size), 7.0, device=device) for _ in range(3)] for _ in "ab"
    )
    with force_backend(triton=attention is triton_attention):
        place(pieces, [pool.unbind() for pool in pools], placements, shift, quant_scales)
    for layer, pool in enumerate(expected):
        stored = [torch.cat([piece[half][layer] for piece in pieces]) for half in (0, 1)]
        cpu_place(
            stored,
            pool,
            placements[layer],
            shift.layers(layer),
            None if quant_scales is None else quant_scales[layer],
        )
    torch.testing.assert_close(pools, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_both_kernels_compile_for_ampere_and_hopper_without_spills():
    pytest.importorskip("triton")
    builds = json.loads(output_of(python("import compile_kernels; compile_kernels.main()"), timeout=900))
    assert {(build["kernel"], build["arch"], build["dtype"]) for build in builds} >= set(
        product(("attention_kernel", "place_kernel"), (80, 90), ("*fp16", "*bf16"))
    )
    for build in builds:
        assert build["cubin_bytes"] > 0
        assert build["STACK"] == build["LOCAL"] == 0, build
        assert build["shared"] <= {80: 163, 89: 99, 90: 227}[build["arch"]] * 1024, build
