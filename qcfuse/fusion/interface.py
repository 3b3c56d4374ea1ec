"""The types that fusion's steps share, and what they need from an engine (`Model`) and a cache (`KVSource`).

Fusion has no model code. An engine runs its model, and calls back an `AttentionFn` at each layer.
A *row* is a token that runs through the model, and a *slot* is a token's place in the KV pool. A *hybrid* is
a model with recurrent layers as well as attention. Its chunks also have a *summary*, which records how the
chunk changes those layers' state. A variable named `half` holds either the keys or the values.
"""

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
        """Like `rows` with a tensor of indices, but the call costs the CPU less time."""
        return KV(self.keys.index_select(-3, slots), self.values.index_select(-3, slots))

    def write(self, slots: Tensor, source: "KV") -> None:
        self.keys.index_copy_(-3, slots, source.keys)
        self.values.index_copy_(-3, slots, source.values)

    @staticmethod
    def join(parts: Sequence["KV"]) -> "KV":
        keys, values = zip(*parts, strict=True)
        return KV(join(keys), join(values))


def join(pieces: Sequence[Tensor]) -> Tensor:
    """Concatenate keys or values along the token axis."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=-3)


def as_ids(tokens: Sequence[int]) -> Tensor:
    """Token ids as a tensor. This is several times faster than `torch.tensor`."""
    return torch.from_numpy(np.fromiter(tokens, np.int64, len(tokens)))


def synchronize_stream(device: torch.device) -> None:
    """Block until the work that this thread has queued on the device is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


KVPool = Callable[[int], KV]
"""Gives a layer's KV storage, with a row for each slot."""


@dataclass(frozen=True)
class KVSpec:
    """The shape of one tensor-parallel rank's KV."""

    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    summary: tuple[int, int] = (0, 0)
    """The number of recurrent layers, and the length of a chunk's summary for each. See `hybrid.py`."""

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
        """Like `empty`, but each head's tokens are contiguous in memory, as attention reads them."""
        shape = (2, self.layers, self.kv_heads, tokens, self.head_size)
        return KV(*torch.empty(shape, dtype=self.dtype, device=device).transpose(2, 3))


AttentionFn = Callable[[int, Tensor, KV], Tensor | None]
"""Attention for one layer: (layer, rotated queries [rows, heads, head size], the rows' fresh KV).

It returns a tensor shaped like the queries, or None to stop the forward pass there. The engine may overwrite
the arguments afterwards, so copy whatever you keep.
"""


class RecurrentState(NamedTuple):
    """What a recurrent layer carries from one token to the next."""

    tail: Tensor
    """The last inputs of its convolution."""
    memory: Tensor
    """[heads, ...]: the state of the recurrence itself."""


MixerFn = Callable[[Tensor, RecurrentState], tuple[Tensor, RecurrentState]]
"""A recurrent layer: (consecutive rows [rows, hidden size], state before) -> (outputs, state after)."""
RecurrentFn = Callable[[int, Tensor, MixerFn], Tensor]
"""Like `AttentionFn`, for a recurrent layer: (its index among those layers, all the rows, the layer)."""


class CachedSpan(NamedTuple):
    """Cached tokens of a hybrid's prompt, with the summary that lets a recurrent layer skip them."""

    positions: range
    summary: Tensor


class RopeParams(NamedTuple):
    """How RoPE rotates a model's keys with their position."""

    frequencies: Tensor
    """[kinds of layer, KV heads or 1, channel pairs], float32: the angle per position, or 0 without RoPE."""
    kinds: Sequence[int]
    """For each layer, its index into `frequencies`."""
    pairing: Pairing


class QuantScales(NamedTuple):
    """Each channel's mean and unit, from `find_quant_scales`. 4-bit KV stores (number - mean) / unit."""

    table: Tensor
    """[layers, 2 (keys, values), 2 (mean, unit), 1, KV heads, head size], in float32 on the device."""
    name: str  # A hash of the sample that they were measured on.


class KVLayout(Protocol):
    """How a layer stores its KV, if not in the shape that attention reads. `LatentLayout` is an example."""

    def expand(self, kept: KV) -> KV:
        """Convert stored KV to keys and values whose head size is the queries'."""


class AttentionOptions(NamedTuple):
    """How a layer's attention differs from the plain kind. `sparse_attention` explains `cap` and `sinks`."""

    cap: float | None = None
    sinks: Tensor | None = None
    kv_layout: KVLayout | None = None

    def expand(self, kept: KV) -> KV:
        return self.kv_layout.expand(kept) if self.kv_layout else kept


class LoRAAdapter(NamedTuple):
    """A fusion method's LoRA weights, for some of the model's linear layers."""

    method: str
    weights: Mapping[tuple[int, str], tuple[Tensor, Tensor]]
    """[inputs, rank] and [rank, outputs], keyed by layer index and module name, such as "mlp.up_proj"."""


class ForwardOptions(NamedTuple):
    """Options of one forward pass that treat some rows differently from others."""

    wanted: Mapping[int, Tensor] = {}
    """By layer, the only rows whose output is read. An engine may skip that layer's MLP for the others."""
    adapters: Sequence[tuple[LoRAAdapter, Tensor]] = ()
    """Each adapter with a mask [rows, 1], which is 1 where it is on and 0 elsewhere."""
    recur: RecurrentFn | None = None
    """Runs the recurrent layers. With None, the rows are taken to be one sequence from its start."""


class ForwardStopped(Exception):
    """An engine raises this to leave its model's layer loop when an `AttentionFn` returns None."""


class Model(Protocol):
    """An engine's model, which runs everything itself except attention."""

    kv_spec: KVSpec
    device: torch.device
    scale: float
    """What attention multiplies query-key products by."""
    rank: int
    ranks: int
    """The tensor-parallel size. Each rank has some of the heads."""
    rope_params: RopeParams
    quant_scales: QuantScales | None
    """Set only if KV is stored in 4 bits."""
    windows: Sequence[int | None]
    """Each layer's sliding window, if it has one: how many keys a row sees, counting itself."""
    attention_options: list[AttentionOptions]
    is_hybrid: bool
    """Whether it has recurrent layers, which carry a state in place of KV. They do not count as `layers`."""
    initial_states: Sequence[RecurrentState]
    """Each recurrent layer's state before the first token."""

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

    def sync_errors(self) -> AbstractContextManager[None]:
        """A context in which an error on one rank is raised on all, so that none waits for ever."""


def to_device(model: Model, tensor: Tensor) -> Tensor:
    """Copy to the model's device asynchronously. A plain copy would wait for all the work queued there."""
    return tensor.to(model.device, non_blocking=True)


def gather_heads(model: Model, local: Tensor, axis: int) -> Tensor:
    """Gather the heads of all ranks along `axis`, in float32."""
    by_rank = local.new_zeros((model.ranks, *local.shape), dtype=torch.float32)
    by_rank[model.rank] = local
    return torch.cat(model.mean_over_ranks(by_rank * len(by_rank)).unbind(), axis)


def local_heads(model: Model, kv: KV) -> KV:
    """Take this rank's heads out of KV that has every head. If ranks outnumber heads, some share one."""
    first = model.rank * kv.keys.shape[-2] // model.ranks
    return KV(*(half[..., first : first + model.kv_spec.kv_heads, :] for half in kv))


class Anchors(NamedTuple):
    """The few tokens that stand in for their chunks during the probe."""

    rows: Tensor
    """[anchors]: their indices among the chunk's tokens."""
    kv: KV
    """Their stacked KV, starting at layer 0."""


class Pending(Protocol[T_co]):
    """A read in progress. Like a future's, its `result` blocks until the data has arrived."""

    def result(self) -> T_co: ...


class KVSource(Protocol):
    """Supplies the stored KV of a prompt's cached spans, reading layers in the background.

    Keys are as encoded, not yet rotated to their place. KV comes as a list of consecutive pieces, which saves
    the copy that joining them would take.
    """

    @property
    def positions(self) -> Tensor:
        """[tokens], ascending: where each token stands in the prompt."""

    @property
    def shifts(self) -> Tensor:
        """[tokens]: each token's position in the prompt, minus the position at which it was encoded."""

    @property
    def offsets(self) -> Tensor:
        """[tokens]: each token's index within its chunk."""

    def anchors(self, depth: int) -> tuple[Tensor, Sequence[KV]]:
        """Which tokens are anchors, and their stacked KV at the first `depth` layers."""

    def keys(self, layer: int) -> Pending[Sequence[Tensor]]: ...

    def layer(self, layer: int) -> Pending[Sequence[KV]]: ...

    def load_stage(self, layer: int) -> tuple[range, Sequence[KV]]:
        """The layers that load together with this one, and their stacked KV. It starts reading the next."""

    def cached_spans(self) -> Sequence[CachedSpan]:
        """For a hybrid: each span, with its summary on the model's device."""

    def read_ahead(self) -> None:
        """Queue reads of the first layers, behind any reads already queued. `load_stage` collects them."""

    def restricted_to(self, window: range) -> "KVSource":
        """A source for only the part of the spans that lies in `window`."""


@dataclass(frozen=True, eq=False)
class CachedPrompt:
    """A prompt with cached spans, and all that the probe and a method need to score them."""

    model: Model
    pool: KVPool
    prefix_slots: Tensor
    """The slots of the prefix tokens that already have KV. A pass must compute the rest of the prefix."""
    prefix_length: int
    """How many tokens stand before the first cached span."""
    tokens: Tensor
    """[positions], on the CPU: the whole prompt's token ids."""
    question: Tensor
    """[rows], on the CPU: the question's token ids, which the probe runs."""
    question_start: int
    source: KVSource
    trace: Trace
    state: Mapping[int, RecurrentState] = field(default_factory=dict)
    """For a hybrid: each recurrent layer's state after the prefix."""

    def prefix(self, layer: int) -> KV:
        return self.pool(layer).take(self.prefix_slots)
