"""The attention kernel against PyTorch's own ways of attending from scattered rows."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_RATIO
from qcfuse.errors import EngineError, RequestError
from qcfuse.models.spec import choose_device, named_dtype
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import Report
from qcfuse_eval.machine import hardware, median_seconds
from qcfuse_kernels import RowLayout, sparse_attention

Work = Callable[[], Tensor]

_CALLS_PER_TIMING = {"cpu": 1, "cuda": 10}
_DEFAULT_LENGTHS = {"cpu": (1024, 2048), "cuda": (8192, 16384, 32768)}
_DEFAULT_DTYPE = {"cpu": "float32", "cuda": "bfloat16"}
_TOLERANCE = 0.05


def _batched(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).contiguous()[None]


def _qcfuse(queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Work:
    layout = RowLayout([rows.cpu()], [torch.arange(len(keys), device=keys.device)])
    return lambda: sparse_attention(queries, keys, values, layout, keys.shape[2] ** -0.5)


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor) -> Work:
    """Masked SDPA. KV heads are repeated beforehand, since not every backend takes both a mask and GQA."""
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
def measure(
    keys: Annotated[
        str | None, Option(help="Prompt lengths.  [default: 8192,16384,32768, or on a CPU 1024,2048]")
    ] = None,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    heads: Annotated[int, Option(min=1, help="Query heads.")] = 32,
    kv_heads: Annotated[int, Option(min=1, help="KV heads.")] = 8,
    head_size: Annotated[int, Option(min=8, max=256, help="Their size.")] = 128,
    peers: Annotated[str, Option(help="Masked SDPA, and FlexAttention, which compiles first.")] = "sdpa,flex",
    device: options.Device = "auto",
    dtype: Annotated[str | None, Option(help="[default: bfloat16, or on a CPU float32]")] = None,
) -> Report:
    """Masks and layouts are made beforehand, untimed."""
    if heads % kv_heads:
        raise RequestError(f"{heads} heads cannot share {kv_heads} KV heads evenly. Give a multiple.")
    names = [options.one_of(PEERS, name.strip(), "peer") for name in peers.split(",")]
    torch_device, cases = choose_device(device), []
    dtype = dtype or _DEFAULT_DTYPE[torch_device.type]
    lengths = options.parse_ints(keys, "--keys") if keys else None
    machine = hardware(torch_device)
    lines = [f"{machine}, {dtype}, {heads} heads on {kv_heads} KV heads of size {head_size}", ""]
    for length in track(lengths or _DEFAULT_LENGTHS[torch_device.type], "Timing", enabled=True):
        draw = torch.Generator().manual_seed(0)
        rows = torch.randperm(length, generator=draw)[: max(1, round(ratio * length))].sort().values
        shapes = [(len(rows), heads, head_size), *[(length, kv_heads, head_size)] * 2]
        drawn = (torch.randn(shape, generator=draw).to(torch_device, named_dtype(dtype)) for shape in shapes)
        inputs = *drawn, rows.to(torch_device)
        works, failures = {"qcfuse": _qcfuse(*inputs)}, {}
        expected = works["qcfuse"]()
        for name in names:
            try:
                work = PEERS[name](*inputs)
                difference = float((work() - expected).abs().max())
            except Exception as error:  # Such as no compiler. The errors have no common base.
                failures[name] = f"{type(error).__name__}: {str(error).splitlines()[0]}"
                continue
            if not difference <= _TOLERANCE:
                raise EngineError(f"At {length} keys, the kernel and {name} differ by {difference}.")
            works[name] = work
        seconds = median_seconds(list(works.values()), torch_device, _CALLS_PER_TIMING[torch_device.type])
        ms = {name: 1000 * elapsed for name, elapsed in zip(works, seconds, strict=True)}
        cases.append({"keys": length, "rows": len(rows), "ms": ms, "failures": failures})
        times = "".join(f", {name} {ms[name]:.2f} ms ({ms[name] / ms['qcfuse']:.2f}x)" for name in [*ms][1:])
        lines.append(f"{length:7,} keys, {len(rows):6,} rows: qcfuse {ms['qcfuse']:.2f} ms{times}")
        lines += [f"  {name} did not run. {reason}" for name, reason in failures.items()]
    result = {"hardware": machine, "dtype": dtype, "heads": (heads, kv_heads, head_size), "cases": cases}
    return Report(result, "\n".join(lines))
