"""What fusion asks of an engine, and of whatever holds the cached KV."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from qcfuse.utils.trace import Trace
from qcfuse_kernels import Pairing
from qcfuse_kernels.quantise import stored_size

T_co = TypeVar("T_co", covariant=True)


class KV(NamedTuple):
    """Keys (already rotated) and values, each [tokens, KV heads, head size] for one layer.

    Where a docstring says "stacked", each has a leading axis of layers.
    """

    keys: Tensor
    values: Tensor

    def layer(self, index: int | slice) -> "KV":
        return KV(self.keys[index], self.values[index])

    def layers(self) -> list["KV"]:
        return list(map(KV, self.keys.unbind(), self.values.unbind()))

    def rows(self, index: Tensor | slice) -> "KV":
        return KV(self.keys[..., index, :, :], self.values[..., index, :, :])

    def take(self, slots: Tensor) -> "KV":
        """Like `rows`, in less of the host's time."""
        return KV(self.keys.index_select(-3, slots), self.values.index_select(-3, slots))

    def write(self, slots: Tensor, source: "KV") -> None:
        self.keys.index_copy_(-3, slots, source.keys)
        self.values.index_copy_(-3, slots, source.values)

    @staticmethod
    def join(parts: Sequence["KV"]) -> "KV":
        keys, values = zip(*parts, strict=True)
        return KV(join(keys), join(values))


def join(pieces: Sequence[Tensor]) -> Tensor:
    """Keys or values, end to end."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=-3)


def as_ids(tokens: Sequence[int]) -> Tensor:
    """Several times quicker than `torch.tensor`."""
    return torch.from_numpy(np.fromiter(tokens, np.int64, len(tokens)))


def wait_for(device: torch.device) -> None:
    """Until the work that this thread has queued there is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


KVPool = Callable[[int], KV]
"""Gives a layer's KV storage, with a row for each slot."""


@dataclass(frozen=True)
class KVSpec:
    """The shape of one rank's KV."""

    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    summary: tuple[int, int] = (0, 0)
    """The recurrent layers, and how many numbers sum up a chunk for each. See `qcfuse.fusion.hybrid`."""

    @property
    def summary_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == torch.float32 else torch.bfloat16

    @property
    def summary_bytes(self) -> int:
        return math.prod(self.summary) * self.summary_dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.dtype.itemsize

    def stored_as(self, dtype: torch.dtype) -> "KVSpec":
        return replace(self, head_size=stored_size(self.head_size, dtype), dtype=dtype)

    def empty(self, tokens: int, device: torch.device) -> KV:
        """Stacked, uninitialised KV."""
        shape = (2, self.layers, tokens, self.kv_heads, self.head_size)
        return KV(*torch.empty(shape, dtype=self.dtype, device=device))

    def pool(self, tokens: int, device: torch.device) -> KV:
        """Like `empty`, with each head's tokens together in memory, as attention reads them."""
        shape = (2, self.layers, self.kv_heads, tokens, self.head_size)
        return KV(*torch.empty(shape, dtype=self.dtype, device=device).transpose(2, 3))


AttentionFn = Callable[[int, Tensor, KV], Tensor | None]
"""Attention for one layer: (layer, rotated queries [rows, heads, head size], the rows' fresh KV).

Returns a tensor shaped like the queries, or None to stop the model there. The engine may overwrite the
arguments afterwards, so what is kept of them must be a copy.
"""


class RecurrentState(NamedTuple):
    """What a recurrent layer carries from one token to the next."""

    tail: Tensor
    """The last inputs of its convolution."""
    memory: Tensor
    """[heads, ...]."""


MixerFn = Callable[[Tensor, RecurrentState], tuple[Tensor, RecurrentState]]
"""A recurrent layer: from neighbouring rows [rows, hidden size] and the state before them, to those after."""
RecurrentFn = Callable[[int, Tensor, MixerFn], Tensor]
"""Like `AttentionFn`, for a recurrent layer: (its number among those, all the rows, the layer)."""


class CachedSpan(NamedTuple):
    """Cached tokens of a hybrid's prompt, which a stored summary can stand for."""

    positions: range
    summary: Tensor


class RopeParams(NamedTuple):
    """How a model's keys turn with their position."""

    frequencies: Tensor
    """[kinds, KV heads or 1, pairs], float32: the angle of a step. Zeros are for layers that turn nothing."""
    kinds: Sequence[int]
    """Which row each layer has."""
    pairing: Pairing


class QuantScales(NamedTuple):
    """What KV in 4 bits is measured against. `qcfuse.fusion.encode` finds it."""

    table: Tensor
    """[layers, keys and values, means and units, 1, KV heads, head size], in float32 on the device."""
    name: str


class KVLayout(Protocol):
    """How a layer's KV is kept, if that is not as its attention reads it. `qcfuse.fusion.attention` has two."""

    def expand(self, kept: KV) -> KV:
        """With heads of the queries' size."""


class AttentionOptions(NamedTuple):
    """What sets a layer's attention apart. The first two are as in `sparse_attention`."""

    cap: float | None = None
    sinks: Tensor | None = None
    packing: KVLayout | None = None

    def expand(self, kept: KV) -> KV:
        return self.packing.expand(kept) if self.packing else kept


class LoRAAdapter(NamedTuple):
    """A method's low-rank addition to some of a model's linear layers."""

    method: str
    weights: Mapping[tuple[int, str], tuple[Tensor, Tensor]]
    """[inputs, rank] and [rank, outputs], by the layer and the name within it, such as "mlp.up_proj"."""


class ForwardOptions(NamedTuple):
    """How some rows of one pass differ from the others."""

    wanted: Mapping[int, Tensor] = {}
    """By layer, the only rows whose output of it is read. An engine may spare the others its MLP."""
    adapters: Sequence[tuple[LoRAAdapter, Tensor]] = ()
    """Each with [rows, 1], which is 1 where it is on and 0 elsewhere."""
    recur: RecurrentFn | None = None
    """With none, the rows are one text from its start."""


class ForwardStopped(Exception):
    """How an engine unwinds its model's layer loop when `AttentionFn` returns None."""


class Model(Protocol):
    """An engine's own model code, with attention left to us."""

    kv_spec: KVSpec
    device: torch.device
    scale: float
    """What attention multiplies query-key products by."""
    rank: int
    ranks: int
    """Under tensor parallelism, each rank has some of the heads."""
    rotations: RopeParams
    quant_scales: QuantScales | None
    """Only if KV is stored in 4 bits."""
    windows: Sequence[int | None]
    """For each layer: how many keys a row sees, its own among them, if the layer has a sliding window."""
    attention_options: list[AttentionOptions]
    is_hybrid: bool
    """Whether some of its layers are recurrent, and carry a state in place of KV."""
    initial_states: Sequence[RecurrentState]
    """Of a hybrid: each recurrent layer's state before any token. All else counts attention layers only."""

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        forward_options: ForwardOptions | None = None,
    ) -> Tensor | None:
        """Run `tokens` [rows] at `positions` [rows]. Returns the final hidden states, or None if stopped."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], from final hidden states."""

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        """Average over tensor-parallel ranks. Every rank must call it at the same point."""

    def in_step(self) -> AbstractContextManager[None]:
        """An error within it on one rank is raised on all, so that none is left waiting for the others."""


def to_device(model: Model, tensor: Tensor) -> Tensor:
    """On the model's device. A plain copy would make the host wait for all the work that is queued there."""
    return tensor.to(model.device, non_blocking=True)


def all_heads(model: Model, own: Tensor, axis: int) -> Tensor:
    """In float32, with every rank's heads along `axis`."""
    ranks = own.new_zeros((model.ranks, *own.shape), dtype=torch.float32)
    ranks[model.rank] = own
    return torch.cat(model.mean_over_ranks(ranks * len(ranks)).unbind(), axis)


class Anchors(NamedTuple):
    """The few tokens that stand in for their chunks during the probe."""

    rows: Tensor
    """[anchors]: which tokens they are."""
    kv: KV
    """Stacked, from layer 0."""


class Pending(Protocol[T_co]):
    """A read that has begun."""

    def result(self) -> T_co: ...


class KVSource(Protocol):
    """A prompt's cached spans, as they were encoded. Layers are read in the background.

    KV comes as a list of pieces, end to end, so that what is in memory need not be copied to join it.
    """

    @property
    def positions(self) -> Tensor:
        """[tokens], ascending: where each token stands in the prompt."""

    @property
    def shifts(self) -> Tensor:
        """[tokens]: its position now, less the position at which it was encoded."""

    @property
    def offsets(self) -> Tensor:
        """[tokens]: where it stands in its chunk."""

    def anchors(self, depth: int) -> tuple[Tensor, Sequence[KV]]:
        """Which tokens are anchors, and their stacked KV at the first `depth` layers."""

    def keys(self, layer: int) -> Pending[Sequence[Tensor]]: ...

    def layer(self, layer: int) -> Pending[Sequence[KV]]: ...

    def stage(self, layer: int) -> tuple[range, Sequence[KV]]:
        """The layers that arrive together with this one, and their stacked KV. It then reads on."""

    def cached_spans(self) -> Sequence[CachedSpan]:
        """Of a hybrid: each span, with its summary on the model's device."""

    def read_ahead(self) -> None:
        """Start on the first layers, after whatever has been asked for. `stage` takes them."""

    def touching(self, window: range) -> "KVSource":
        """The part of the spans that lies in `window`."""


@dataclass(frozen=True, eq=False)
class CachedPrompt:
    """A prompt whose cached spans are still to be fused."""

    model: Model
    pool: KVPool
    prefix_slots: Tensor
    """Of as much of the prefix as is in the pool. Any pass over the prompt must run the rest."""
    prefix_length: int
    tokens: Tensor
    """[positions], on the CPU."""
    question: Tensor
    """[rows], on the CPU: what the probe runs."""
    question_start: int
    source: KVSource
    trace: Trace
    state: Mapping[int, RecurrentState] = field(default_factory=dict)
    """Of a hybrid: each recurrent layer's, after the prefix."""

    def prefix(self, layer: int) -> KV:
        return self.pool(layer).take(self.prefix_slots)
