"""`qcfuse bench kernel`."""

from typing import Annotated

from typer import Option

from qcfuse.cli import options
from qcfuse.cli.output import print_json, printable
from qcfuse.errors import RequestError
from qcfuse.query import DEFAULT_RATIO, check_number


def kernel(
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
    as_json: options.Json = False,
) -> None:
    """Time the attention kernel against masked SDPA and FlexAttention, on the same rows."""
    check_number(ratio, "ratio", 0, 1)
    lengths = options.whole_numbers(keys, "--keys") if keys else None
    if heads % kv_heads:
        raise RequestError(f"{heads} heads cannot share {kv_heads} KV heads evenly. Give a multiple.")
    from qcfuse.models.spec import choose_device, named_dtype
    from qcfuse_eval.bench.kernels import PEERS, describe, measure_kernel

    names = [name.strip() for name in peers.split(",")]
    if unknown := set(names) - PEERS.keys():
        raise RequestError(f"There is no peer {min(unknown)!r}. Choose from {', '.join(PEERS)}.")
    where = choose_device(device)
    usual = ([8192, 16384, 32768], "bfloat16") if where.type == "cuda" else ([1024, 2048], "float32")
    result = measure_kernel(
        lengths or usual[0], ratio, (heads, kv_heads, head_size), names, where, named_dtype(dtype or usual[1])
    )
    if as_json:
        print_json(result)
    else:
        print(printable(describe(result)))
