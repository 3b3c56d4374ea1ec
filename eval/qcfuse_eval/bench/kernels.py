"""The attention kernel against PyTorch's own ways of attending from scattered rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from qcfuse.errors import EngineError
from qcfuse.models.spec import choose_device, named_dtype
from qcfuse.progress import track
from qcfuse_eval.machine import hardware, median_seconds
from qcfuse_kernels import RowLayout, sparse_attention

Work = Callable[[], Tensor]

_CALLS_A_TIMING = {"cpu": 1, "cuda": 10}
_USUAL_LENGTHS = {"cpu": (1024, 2048), "cuda": (8192, 16384, 32768)}
_USUAL_DTYPE = {"cpu": "float32", "cuda": "bfloat16"}
_TOLERANCE = 0.05


def _batched(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).contiguous()[None]


def _ours(queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Work:
    layout = RowLayout([rows.cpu()], [torch.arange(len(keys), device=keys.device)])
    return lambda: sparse_attention(queries, keys, values, layout, keys.shape[2] ** -0.5)


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Work:
    """KV heads are repeated beforehand, since not every fused backend takes both a mask and groups."""
    later = torch.arange(len(keys), device=keys.device) > rows[:, None]
    mask = queries.new_zeros(later.shape).masked_fill_(later, -torch.inf)
    group = queries.shape[1] // keys.shape[1]
    key, value = (_batched(half.repeat_interleave(group, 1)) for half in (keys, values))
    query = _batched(queries)
    return lambda: scaled_dot_product_attention(query, key, value, mask)[0].transpose(0, 1)


def _flex(queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Work:
    padded = torch.cat([rows, rows.new_zeros(-len(rows) % 128)])  # The mask is asked about whole blocks.
    mask = create_block_mask(
        lambda _, __, row, key: key <= padded[row], None, None, len(rows), len(keys), keys.device
    )
    torch.compiler.reset()
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    inputs = [_batched(tensor) for tensor in (queries, keys, values)]
    return lambda: compiled(*inputs, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)


PEERS = {"sdpa": _sdpa, "flex": _flex}


@torch.no_grad()
def measure_kernel(
    lengths: Sequence[int] | None,
    ratio: float,
    heads: tuple[int, int, int],
    peers: Sequence[str],
    device_name: str,
    dtype_name: str | None,
) -> dict[str, Any]:
    """`heads` is query heads, KV heads and their size. Masks and layouts are made beforehand, untimed."""
    device, cases = choose_device(device_name), []
    dtype = named_dtype(dtype_name or _USUAL_DTYPE[device.type])
    for length in track(lengths or _USUAL_LENGTHS[device.type], "Timing", enabled=True):
        draw = torch.Generator().manual_seed(0)
        rows = torch.randperm(length, generator=draw)[: max(1, round(ratio * length))].sort().values
        shapes = [(len(rows), heads[0], heads[2]), *[(length, *heads[1:])] * 2]
        inputs = *(torch.randn(shape, generator=draw).to(device, dtype) for shape in shapes), rows.to(device)
        works, failures = {"qcfuse": _ours(*inputs)}, {}
        expected = works["qcfuse"]()
        for name in peers:
            try:
                work = PEERS[name](*inputs)
                difference = float((work() - expected).abs().max())
            except Exception as error:  # Such as no compiler. The errors have no common base.
                failures[name] = f"{type(error).__name__}: {str(error).splitlines()[0]}"
                continue
            if not difference <= _TOLERANCE:
                raise EngineError(f"At {length} keys, the kernel and {name} differ by {difference}.")
            works[name] = work
        seconds = median_seconds(list(works.values()), device, _CALLS_A_TIMING[device.type])
        ms = {name: 1000 * own for name, own in zip(works, seconds, strict=True)}
        cases.append({"keys": length, "rows": len(rows), "ms": ms, "failures": failures})
    return {
        "hardware": hardware(device),
        "dtype": str(dtype).removeprefix("torch."),
        "heads": heads,
        "cases": cases,
    }


def describe(result: dict[str, Any]) -> str:
    heads = "{} heads on {} KV heads of size {}".format(*result["heads"])
    lines = [f"{result['hardware']}, {result['dtype']}, {heads}", ""]
    for case in result["cases"]:
        (_, ours), *peers = case["ms"].items()
        times = "".join(f", {name} {ms:.2f} ms ({ms / ours:.2f}x)" for name, ms in peers)
        lines.append(f"{case['keys']:7,} keys, {case['rows']:6,} rows: qcfuse {ours:.2f} ms{times}")
        lines += [f"  {name} did not run. {reason}" for name, reason in case["failures"].items()]
    return "\n".join(lines)
