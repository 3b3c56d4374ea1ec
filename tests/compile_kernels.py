"""Compiles the Triton kernels for real GPUs without one. It needs a process without the interpreter."""

import json
import re
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from qcfuse_kernels import Pairing, triton_attention, triton_place

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def attention(arch, dtype, head_size, sliding, cap=0.0, sinks=False):
    torch_dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    types = dict.fromkeys(["queries", "keys", "values", "result"], f"*{dtype}")
    types |= {"positions": "*i64", "slots": "*i64", "blocks": "*i32", "scale_log2": "fp32", "sinks": "*fp32"}
    settings = triton_attention.launch_settings(torch_dtype, head_size, 4, arch) | {
        "SLIDING": sliding,
        "CAP_LOG2": cap,
        "SINKS": sinks,
    }
    return build(triton_attention.attention_kernel, arch, types, settings)


def place(arch, dtype, head_size, stored, features, angles=None, pairing=()):
    types = {"table": "*i64", "like_stored": f"*{stored}", "like_pool": f"*{dtype}"}
    types |= {"slots": "*i64", "quant_scales": "*fp32"}
    types |= dict.fromkeys(["features", "key_shifts", "value_shifts"], f"*{dtype}")
    settings = triton_place.launch_settings(
        head_size,
        {"i8": torch.int8, "u8": torch.uint8}.get(stored, torch.float16),
        features,
        angles or (1, head_size // 2),
        Pairing(*pairing),
    )
    return build(
        triton_place.place_kernel, arch, types, settings | {"STORED_ALIGNED": 16, "POOL_ALIGNED": 16}
    )


def build(function, arch, given, constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    names = function.arg_names
    types = {name: "constexpr" if name in constants else "i32" for name in names} | given
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(names)
        if types[name] not in ("constexpr", "fp32") and name not in ("slots", "window")
    }
    source = ASTSource(function, types, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    return {
        "arch": arch,
        "kernel": function.__name__,
        "dtype": given.get("keys") or given["like_pool"],
        "cubin_bytes": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        **{name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)},
    }


def main():
    cases = list(product((80, 90), ("fp16", "bf16"), (64, 128)))
    others = [(89, "bf16", 128), (80, "bf16", 256), (90, "bf16", 256)]  # Gemma 3 has heads of 256.
    builds = [attention(*case, sliding) for case in (*cases, *others) for sliding in (False, True)]
    builds += [
        place(*case, *own) for case in cases for own in ((case[1], 0), (case[1], 55), ("i8", 55), ("u8", 55))
    ]
    for arch in (80, 90):  # As gpt-oss, Gemma 2, DeepSeek and Gemma 4 need them; then GLM-4 and Qwen3.5 too.
        builds += [
            attention(arch, "bf16", *own)
            for own in ((64, True, 0.0, True), (256, False, 72.1), (192, False), (512, False))
        ]
        builds += [
            place(arch, "bf16", size, stored, 55, *own)
            for size, stored, *own in (
                (288, "i8", (1, 32), (224, True)),
                (256, "bf16", (4, 128)),
                (128, "bf16", (1, 32), (0, True)),
                (256, "i8", (1, 32)),
                (288, "u8", (1, 32), (224, True)),
            )
        ]
    print(json.dumps(builds))
