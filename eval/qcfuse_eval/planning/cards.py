"""The rates of a GPU that is not at hand, from its maker's published figures."""

from typing import NamedTuple

from qcfuse.errors import RequestError
from qcfuse.kv.planning.costs import Compute
from qcfuse.kv.planning.sizes import Sizes

DISK_BYTES_PER_S = 5 * 10**9
"""Assumed of the NVMe drive beside such a card."""
_OF_PEAK_FLOPS = 0.5
"""What our own full prefill of 10,000 tokens reached on an H100."""
_OF_PEAK_BANDWIDTH = 0.8
"""Assumed."""


class Card(NamedTuple):
    tflops: float
    """Dense, in 16 bits."""
    memory_bytes_per_s: float
    pcie_bytes_per_s: float
    """One way."""
    batch_rows: int = 8192
    """The most that SGLang prefills at once on it, by default."""

    def compute(self, sizes: Sizes) -> Compute:
        geometry, bandwidth = sizes.geometry, _OF_PEAK_BANDWIDTH * self.memory_bytes_per_s
        placed_bytes = (sizes.stored_token_bytes + geometry.token_bytes) / geometry.layers
        weight_bytes = sizes.layer_weights * geometry.dtype.itemsize
        return Compute(
            _OF_PEAK_FLOPS * self.tflops * 1e12, weight_bytes / bandwidth, placed_bytes / bandwidth
        )

    @property
    def copy_bytes_per_s(self) -> float:
        return _OF_PEAK_BANDWIDTH * self.pcie_bytes_per_s


CARDS = {
    "h100": Card(989, 3.35e12, 64e9),  # SXM
    "h200": Card(989, 4.8e12, 64e9),  # SXM
    "a100": Card(312, 2.039e12, 32e9),  # SXM, 80 GB
    "l40s": Card(362, 0.864e12, 32e9, 4096),
}


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise RequestError(f"There is no GPU {name!r:.80}. Choose {', '.join(CARDS)}.")
    return CARDS[name.lower()]
