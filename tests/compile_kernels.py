"""Compiles the Triton kernel for real GPUs without one. It needs a process without the interpreter."""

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

from qcfuse_kernels.triton_attention import attention_kernel, launch_settings

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def build(arch, dtype, head_size):
    constants = launch_settings({"fp16": torch.float16, "bf16": torch.bfloat16}[dtype], head_size, group=4)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    names = attention_kernel.arg_names
    types = {name: "constexpr" if name in constants else "i32" for name in names}
    types |= dict.fromkeys(["queries", "keys", "values", "result"], f"*{dtype}")
    types |= {"positions": "*i64", "slots": "*i64", "blocks": "*i32", "scale_log2": "fp32"}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(names)
        if types[name] not in ("constexpr", "fp32")
    }
    source = ASTSource(attention_kernel, types, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    return {
        "arch": arch,
        "dtype": dtype,
        "head_size": head_size,
        "cubin_bytes": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        **{name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)},
    }


def main():
    print(json.dumps([build(*case) for case in product((80, 90), ("fp16", "bf16"), (64, 128))]))
