"""An SGLang platform that lets stock SGLang run on any CPU, with PyTorch's own operations."""

import os
from collections.abc import Callable
from typing import Any

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

from qcfuse.engines.sglang.support import CPU_POOL_TOKENS
from qcfuse.utils.processor import cpu_has_bfloat16


def _set_default_device(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Set the device to "cpu". SGLang would ask the platform, and fail because the answer is no string."""
    from sglang.srt.arg_groups.overrides import declare_resolution

    declare_resolution(server_args, "qcfuse-cpu", device=server_args.device or "cpu")
    previous(server_args)


class PlainCpuPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def __init__(self) -> None:
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        register_resolution_hook("handle_missing_default_values")(_set_default_device)

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        if server_args.dtype == "auto" and not server_args.quantization and not cpu_has_bfloat16():
            server_args.dtype = "float32"
        # SGLang would otherwise take most of the memory, and spin on a core while it is idle.
        if not server_args.max_total_tokens:
            server_args.max_total_tokens = max(CPU_POOL_TOKENS, server_args.context_length or 0)
        server_args.sleep_on_idle = True
        # Depending on what was loaded earlier, glibc may return each layer's activations to the system.
        # Faulting them in again takes up to a tenth of the scheduler's time.
        os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
