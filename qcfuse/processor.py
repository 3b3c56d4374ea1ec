"""What this machine's CPU does quickly."""

import torch


def multiplies_bfloat16() -> bool:
    """Without these instructions, bfloat16 is several times slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()  # noqa: SLF001
